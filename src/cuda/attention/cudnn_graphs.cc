#include "cuda/attention/cudnn_graphs.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <array>
#include <bit>
#include <map>
#include <mutex>

#include "base/fail.h"
#include "cuda/runtime/recent.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace seqfuse::cuda {
namespace {

namespace frontend = cudnn_frontend;
using Node = std::shared_ptr<frontend::graph::Tensor_attributes>;
using Member = Tensor CudnnTensors::*;

// A tensor's place here, counted from 1, is its name in the graph.
constexpr std::array<Member, 9> kMembers = {
    &CudnnTensors::query,      &CudnnTensors::key,      &CudnnTensors::value,
    &CudnnTensors::y,          &CudnnTensors::log_sum,  &CudnnTensors::grad_y,
    &CudnnTensors::grad_query, &CudnnTensors::grad_key, &CudnnTensors::grad_value};

// Guards the cache, and the handles, each of which has one stream at a time.
std::mutex mutex;

void Check(cudnnStatus_t status, const char* call) {
  if (status != CUDNN_STATUS_SUCCESS)
    Fail<ErrorCode::kDevice>(call, " failed with status ", int{status});
}

cudnnHandle_t HandleOf(int device) {
  if (frontend::cudnn_dlhandle == nullptr)
    frontend::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_NOW);
  if (frontend::cudnn_dlhandle == nullptr)
    Fail<ErrorCode::kUnimplemented>("cuDNN does not load: ", dlerror());
  static auto& handles = *new std::map<int, cudnnHandle_t>;
  cudnnHandle_t& handle = handles[device];
  if (handle == nullptr) Check(frontend::detail::create_handle(&handle), "cudnnCreate");
  return handle;
}

std::vector<int64_t> AsVector(const Shape& shape) { return {shape.begin(), shape.end()}; }

// cuDNN wants a real stride even on an axis of extent 1.
std::vector<int64_t> StridesOf(const Tensor& tensor) {
  std::vector<int64_t> strides = AsVector(tensor.strides);
  for (int axis = 2; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) strides[axis] = strides[axis + 1] * tensor.shape[axis + 1];
  }
  return strides;
}

std::shared_ptr<frontend::graph::Graph> MakeGraph(const CudnnTensors& t, float scale, bool causal) {
  using frontend::DataType_t;
  const auto graph = std::make_shared<frontend::graph::Graph>();
  const DataType_t data =
      t.query.dtype == DType::kFloat16 ? DataType_t::HALF : DataType_t::BFLOAT16;
  graph->set_io_data_type(data)
      .set_intermediate_data_type(DataType_t::FLOAT)
      .set_compute_data_type(DataType_t::FLOAT);
  const auto describe = [&](frontend::graph::Tensor_attributes& node, Member member) {
    node.set_uid(std::ranges::find(kMembers, member) - kMembers.begin() + 1)
        .set_dim(AsVector((t.*member).shape))
        .set_stride(StridesOf(t.*member))
        .set_data_type(member == &CudnnTensors::log_sum ? DataType_t::FLOAT : data);
  };
  const auto input = [&](Member member) {
    frontend::graph::Tensor_attributes node;
    describe(node, member);
    return graph->tensor(node);
  };
  const auto output = [&](const Node& node, Member member) {
    describe(node->set_output(true), member);
  };

  const Node query = input(&CudnnTensors::query), key = input(&CudnnTensors::key),
             value = input(&CudnnTensors::value);
  if (!t.grad_y) {
    const auto [y, log_sum] = graph->sdpa(query, key, value,
                                          frontend::graph::SDPA_attributes()
                                              .set_attn_scale(scale)
                                              .set_causal_mask(causal)
                                              .set_generate_stats(bool(t.log_sum)));
    output(y, &CudnnTensors::y);
    if (t.log_sum) output(log_sum, &CudnnTensors::log_sum);
    return graph;
  }
  const auto [grad_query, grad_key, grad_value] = graph->sdpa_backward(
      query, key, value, input(&CudnnTensors::y), input(&CudnnTensors::grad_y),
      input(&CudnnTensors::log_sum),
      frontend::graph::SDPA_backward_attributes().set_attn_scale(scale).set_causal_mask(causal));
  output(grad_query, &CudnnTensors::grad_query);
  output(grad_key, &CudnnTensors::grad_key);
  output(grad_value, &CudnnTensors::grad_value);
  return graph;
}

CudnnPlan MakePlan(const CudnnTensors& layouts, float scale, bool causal) {
  cudnnHandle_t handle = HandleOf(layouts.query.device.index);
  const auto graph = MakeGraph(layouts, scale, causal);
  if (graph->build(handle, {frontend::HeurMode_t::A}).is_bad()) return {};
  return {graph->get_workspace_size(),
          [graph, handle](const CudnnTensors& t, void* workspace, void* stream) {
            std::unordered_map<int64_t, void*> addresses;
            for (int64_t i = 0; i < std::ssize(kMembers); ++i) {
              if (t.*kMembers[i]) addresses[i + 1] = (t.*kMembers[i]).data;
            }
            const std::scoped_lock lock(mutex);
            Check(frontend::detail::set_stream(handle, static_cast<cudaStream_t>(stream)),
                  "cudnnSetStream");
            frontend::error_t status = graph->execute(handle, addresses, workspace);
            if (status.is_bad()) Fail<ErrorCode::kDevice>("cuDNN failed: ", status.get_message());
          }};
}

}  // namespace

CudnnPlan PlanWithCudnn(const CudnnTensors& t, float scale, bool causal) {
  std::vector<int64_t> key = {t.query.device.index, std::bit_cast<int32_t>(scale), causal};
  for (const Member member : kMembers) {
    key.push_back(static_cast<int64_t>((t.*member).dtype));
    for (const Shape& part : {(t.*member).shape, (t.*member).strides})
      key.insert(key.end(), part.begin(), part.end());
  }
  static auto& plans = *new Recent<std::vector<int64_t>, CudnnPlan>;
  const std::scoped_lock lock(mutex);
  return plans.Get(key, [&] { return MakePlan(t, scale, causal); });
}

}  // namespace seqfuse::cuda
