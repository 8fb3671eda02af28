#!/usr/bin/env bash
# versions.sh [NAME...]: tests the module that `make build` made against other releases of PyTorch
# and transformers. Each environment holds only the packages that differ from those in .venv.
set -euo pipefail
cd "$(dirname "$0")/../.."
shared=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# The tests that lean most on each library's inner workings.
of_torch=(tests/python/test_{internals,convert,fast_path,frozen,lifetime,replay,stored,tracing,transformer,transforms}.py)
of_transformers=(tests/python/test_{architectures,hugging_face}.py)
export SEQFUSE_TEST_ARCHITECTURES=bert,distilbert,modernbert,gpt2,llama,qwen3,t5,bart,whisper,vit,clip
# These expect every family to be fused, and an older release may have written one differently.
of_newest=(tests/python/test_{families,known_code}.py)

export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # One in .venv may belong to a release that is replaced.
failed=()
for name in ${*:-transformers-4.57 transformers-5.0 torch-2.10 newest}; do
  packages=("${name%-*}==${name##*-}.*")
  case $name in
    transformers-4.*) tests=(tests/install/test_transformers_4.py) ;;
    transformers-*) tests=("${of_transformers[@]}") ;;
    torch-*) tests=("${of_torch[@]}") ;;
    newest) packages=(torch transformers) tests=("${of_torch[@]}" "${of_transformers[@]}" "${of_newest[@]}") ;;
    *) echo "versions.sh: $name is not torch-X.Y, transformers-X.Y or newest" >&2 && exit 2 ;;
  esac
  # An old transformers fails to import beside the newest kernels package, so that follows it.
  packages=("${packages[@]/#transformers==/transformers[hub-kernels]==}")

  environment=.venv/versions/$name
  python=$environment/bin/python
  .venv/bin/python -m venv --without-pip "$environment"
  echo "import site; site.addsitedir('$shared')" >"$(echo "$environment"/lib/python*/site-packages)/shared.pth"
  "$python" -m pip install --quiet --no-compile --no-warn-conflicts --upgrade "${packages[@]}"
  echo "== $name:" $("$python" -m pip freeze | grep -E '^(torch|transformers)==')
  "$python" -m pytest -q -o pythonpath='benchmarks tests/python' -k 'not a_real_' "${tests[@]}" || failed+=("$name")
done
[ ${#failed[@]} = 0 ] || { echo "Failed with: ${failed[*]}" >&2 && exit 1; }
