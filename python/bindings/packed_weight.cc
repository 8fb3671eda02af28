#include "packed_weight.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "base/weight_format.h"

namespace seqfuse::python {
namespace {

using namespace nb::literals;

std::string PrecisionName(const WeightFormat& format) { return Concat(format.precision); }
const char* LayoutName(const WeightFormat& format) {
  return std::array{"strided", "panels", "pairs", "quads", "octets"}.at(
      static_cast<size_t>(format.layout));
}
const char* ScalesName(const WeightFormat& format) {
  return std::array{"none", "per_output"}.at(static_cast<size_t>(format.scales));
}

void UnpackRows(const BoundPackedWeight& self, const std::vector<int64_t>& rows, nb::handle array) {
  std::vector<nb::object> keep_alive;
  const Tensor to = ViewOf(array, keep_alive);
  const Shape shape = {std::ssize(rows), self.weight.shape[1]};
  Require(to.shape == shape, "array must have shape ", shape, ", got ", to.shape);
  for (int64_t i = 0; i < shape[0]; ++i) {
    if (!Range{0, self.weight.shape[0]}.contains(rows[i]))
      Fail<ErrorCode::kOutOfRange>("row ", rows[i], " is out of range");
    Copy(SliceOutputs(self.weight, rows[i], 1), to.Slice(0, i, 1));
  }
}

}  // namespace

void BindPackedWeight(nb::module_& module) {
  nb::class_<WeightFormat>(module, "WeightFormat", "How a packed weight's values are stored.")
      .def_prop_ro("precision", PrecisionName)
      .def_prop_ro("layout", LayoutName)
      .def_prop_ro("scales", ScalesName)
      .def(
          "__eq__", [](const WeightFormat& a, const WeightFormat& b) { return a == b; },
          nb::is_operator())
      .def("__repr__", [](const WeightFormat& format) {
        return Concat("WeightFormat(precision='", PrecisionName(format), "', layout='",
                      LayoutName(format), "', scales='", ScalesName(format), "')");
      });

  using Bound = BoundPackedWeight;
  nb::class_<Bound>(module, "PackedWeight", "An [out, in] weight, packed for inference.")
      .def(
          "__init__",
          [](Bound* self, nb::handle weight, const std::string& precision,
             const std::vector<float>& input_sizes) {
            std::vector<nb::object> keep_alive;
            const PackedWeight packed(ViewOf(weight, keep_alive), PrecisionNamed(precision),
                                      input_sizes);
            new (self) Bound{packed, weight.attr("dtype")};
          },
          "weight"_a, "precision"_a = "exact", "input_sizes"_a = nb::tuple())
      .def_prop_ro("shape",
                   [](const Bound& self) {
                     return nb::make_tuple(self.weight.shape[0], self.weight.shape[1]);
                   })
      .def_ro("dtype", &Bound::dtype)
      .def_prop_ro("format", [](const Bound& self) { return self.weight.format; })
      .def(
          "unpack_into",
          [](const Bound& self, nb::handle array) {
            std::vector<nb::object> keep_alive;
            Copy(self.weight, ViewOf(array, keep_alive));
          },
          "array"_a, "Writes its values, as it rounded them, to an array of the same shape.")
      .def_prop_ro("nbytes", [](const Bound& self) { return PackedBytes(self.weight); })
      .def("unpack_rows_into", UnpackRows, "rows"_a, "array"_a,
           "The same for some rows, as a table's.")
      .def("__repr__", [](const Bound& self) {
        return Concat("<seqfuse packed weight ", static_cast<const Tensor&>(self.weight), ">");
      });
}

Tensor FromStoredPanels(const Tensor& panels) {
  const int64_t out = panels.shape[0], in = panels.shape[2];
  const Tensor dense(nullptr, panels.dtype, {DivideUp(out, kPanelWidth), in, kPanelWidth});
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t stride = axis == 0 ? 0 : dense.strides[axis - 1];
    Require((axis == 0 || panels.shape[axis] == dense.shape[axis - 1]) &&
                (panels.shape[axis] == 1 || panels.strides[axis] == stride || panels.size() == 0),
            "it must have shape [out, in] or be packed, got ", panels.shape);
  }
  Tensor weight = panels;
  weight.shape = {out, in};
  weight.strides = {in, 1};
  weight.format = kExactPanels;
  return weight;
}

}  // namespace seqfuse::python
