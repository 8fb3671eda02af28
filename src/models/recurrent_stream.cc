// A plan is for one length. So a stream makes a few, and runs a block as pieces of those lengths.
#include "models/recurrent_network.h"
#include "plan/plan.h"

namespace seqfuse::models {
namespace {

constexpr const char* kName = "recurrent stream";

// Every length up to this has a plan, and then every power of two, and max_steps.
constexpr int64_t kShortBlock = 16;

Range AddressesOf(std::span<const float> values) {
  return Range{0, static_cast<int64_t>(values.size_bytes())} +
         reinterpret_cast<intptr_t>(values.data());
}

}  // namespace

class Stream {
 public:
  Stream(std::shared_ptr<const RecurrentNetwork> network, int64_t max_steps, int64_t batch)
      : network_(std::move(network)) {
    const RecurrentSizes& sizes = network_->sizes;
    Require(sizes.directions == 1 && !network_->recorded.reverse,
            "a bidirectional or reversed model needs its whole sequence at once");
    Require(max_steps > 0 && batch > 0, "max_steps and batch must be at least 1, got ", max_steps,
            " and ", batch);
    h = Array(DType::kFloat32, {sizes.num_layers, batch, sizes.h_size});
    if (sizes.kind == RecurrentKind::kLstm)
      c = Array(DType::kFloat32, {sizes.num_layers, batch, sizes.hidden_size});
    const Tensor x(nullptr, DType::kFloat32, {max_steps, batch, sizes.input_size});
    const Tensor y(nullptr, DType::kFloat32, {max_steps, batch, sizes.output_size()});
    network_->WithOperator(
        {.x = x, .hx = h, .cx = c, .y = y, .hy = h, .cy = c},
        [&]<class Op>(std::type_identity<Op>, const auto& t, const auto& options) {
          const auto own = std::make_shared<typename Op::Tensors>(t);
          tensors_ = own, x_ = &own->x, y_ = &own->y;
          MakePlans(Op::description(), &options, max_steps);
        });
    WarmUp();
  }

  void Run(std::span<const float> x, std::span<float> y) {
    const int64_t x_step = x_->strides[0], y_step = y_->strides[0];
    const int64_t steps = std::ssize(x) / x_step;
    Require(std::ssize(x) == steps * x_step && std::ssize(y) == steps * y_step, kName,
            ": x must have ", x_step, " values a step and y ", y_step, ", got ", x.size(), " and ",
            y.size(), " in all");
    Require(steps <= pieces_.back().steps, kName, ": a block has at most max_steps, ",
            pieces_.back().steps, ", got ", steps);
    Require(Intersect(AddressesOf(x), AddressesOf(y)).empty(), kName, ": y overlaps x");
    for (int64_t done = 0; done < steps;) {
      const Piece& piece =
          *std::prev(std::ranges::upper_bound(pieces_, steps - done, {}, &Piece::steps));
      x_->shape[0] = y_->shape[0] = piece.steps;
      x_->data = const_cast<float*>(x.data()) + done * x_step;
      y_->data = y.data() + done * y_step;
      piece.plan->Run(handle_, tensors_.get());
      done += piece.steps;
    }
  }

  void Reset() const {
    for (const Array* state : {&h, &c})
      std::fill_n(state->pointer<float>(), *state ? state->size() : 0, 0);
  }

  Array h, c;

 private:
  struct Piece {
    int64_t steps;
    std::shared_ptr<const detail::Plan> plan;
  };

  void MakePlans(const detail::Description& description, const void* options, int64_t max_steps) {
    size_t bytes = 0;
    for (int64_t steps = 0; steps < max_steps;) {
      steps = std::min(steps < kShortBlock ? steps + 1 : 2 * steps, max_steps);
      x_->shape[0] = y_->shape[0] = steps;
      pieces_.push_back({steps, detail::MakePlan(description, {}, tensors_.get(), options)});
      bytes = std::max(bytes, pieces_.back().plan->WorkspaceSize(1));
    }
    workspace_ = Array(DType::kBool, {static_cast<int64_t>(bytes)});
    handle_ = {.threads = 1, .workspace = workspace_.data, .workspace_size_in_bytes = bytes};
  }

  // The longest block and the shortest, so that no later one is the first to touch a page of the
  // workspace or of the code.
  void WarmUp() {
    Reset();
    for (const int64_t steps : {pieces_.back().steps, int64_t{1}}) {
      std::vector<float> x(steps * x_->strides[0]), y(steps * y_->strides[0]);
      Run(x, y);
    }
    Reset();
  }

  std::shared_ptr<const RecurrentNetwork> network_;
  std::shared_ptr<void> tensors_;       // The operator's,
  Tensor *x_ = nullptr, *y_ = nullptr;  // and the two among them that change.
  std::vector<Piece> pieces_;           // The shortest first.
  Array workspace_;
  Handle handle_;
};

}  // namespace seqfuse::models

namespace seqfuse {

RecurrentStream::RecurrentStream(const RecurrentModel& model, int64_t max_steps, int64_t batch)
    : stream_(NamingErrors(models::kName, [&] {
        return std::make_unique<models::Stream>(model.network_, max_steps, batch);
      })) {}
RecurrentStream::RecurrentStream(RecurrentStream&&) noexcept = default;
RecurrentStream& RecurrentStream::operator=(RecurrentStream&&) noexcept = default;
RecurrentStream::~RecurrentStream() = default;

void RecurrentStream::operator()(std::span<const float> x, std::span<float> y) {
  stream_->Run(x, y);
}
void RecurrentStream::Reset() { stream_->Reset(); }
const Tensor& RecurrentStream::h() const& { return stream_->h; }
const Tensor& RecurrentStream::c() const& { return stream_->c; }

}  // namespace seqfuse
