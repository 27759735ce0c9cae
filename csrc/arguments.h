// The one place where tensors become pointers. libtorch is not linked, so a tensor is read
// through its Python attributes, and nothing that fails a check here reaches a kernel.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <climits>
#include <deque>
#include <string_view>

#include "backend.h"

namespace mno {

namespace py = pybind11;
using Shape = std::vector<Index>;
using Tensors = std::vector<py::object>;

inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(std::string("mno_ext: ") + message);
}

inline Precision precision_of(int code) {
  require(code >= 0 && code <= static_cast<int>(Precision::kBf16), "unknown precision");
  return static_cast<Precision>(code);
}

#define MNO_QUOTE(text) #text
#define MNO_EXPAND_AND_QUOTE(macro) MNO_QUOTE(macro)
// Whose memory this module's kernels can read. The emulated GPU reads the host's.
constexpr const char* kDeviceType =
    std::string_view(MNO_EXPAND_AND_QUOTE(MNO_MODULE)) == "_cuda" ? "cuda" : "cpu";

// What every call looks up. Making a string costs more than a lookup with it.
struct Names {
  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }
  static const Names& get() {
    static const Names names;
    return names;
  }

  py::handle shape = intern("shape"), dtype = intern("dtype"), device = intern("device"),
             is_contiguous = intern("is_contiguous"), is_neg = intern("is_neg"),
             data_ptr = intern("data_ptr"), storage = intern("untyped_storage"),
             storage_offset = intern("storage_offset"), nbytes = intern("nbytes"),
             numel = intern("numel"), new_empty = intern("new_empty"), type = intern("type"),
             get_device = intern("get_device"), torch = intern("torch"), tensor = intern("Tensor"),
             float32 = intern("float32");
};

// object.name(), without the bound method and the tuple that pybind11 would make.
inline py::object ask(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// The context of one call, made from (a tensor on the device, stream, precision, threads).
class Call final : public Context {
 public:
  explicit Call(const py::tuple& context)
      : torch_(py::handle(PyImport_GetModuleDict())[names_.torch]),
        tensor_type_(torch_.attr(names_.tensor)),
        float32_(torch_.attr(names_.float32)) {
    require(context.size() == 4, "the context is (tensor, stream, precision, threads)");
    like_ = context[0];
    place_ = like_.attr(names_.device);
    require(place_.attr(names_.type).cast<std::string>() == kDeviceType,
            "the call's device is not one that this module runs on");
    device = greater(ask(like_, names_.get_device).cast<int>(), 0);
    stream = reinterpret_cast<void*>(context[1].cast<std::uintptr_t>());
    precision = precision_of(context[2].cast<int>());
    threads = greater(context[3].cast<int>(), 1);
  }

  float* allocate(Index count) override {
    py::gil_scoped_acquire gil;
    return floats(workspace_.emplace_back(like_.attr(names_.new_empty)(count)), {count},
                  "workspace");
  }

  // The sizes of a tensor with `axes` axes, none of them empty.
  static Shape shape(const py::object& tensor, std::size_t axes, const char* name) {
    const Shape found = tensor.attr(Names::get().shape).cast<Shape>();
    bool usable = found.size() == axes;
    for (const Index size : found) usable = usable && size > 0 && size <= INT_MAX;
    if (!usable) fail(name, std::to_string(axes) + " axes, each of 1 to 2^31 - 1 entries", tensor);
    return found;
  }

  template <class T>
  T* pointer(const py::object& tensor, const char* dtype, const Shape& shape, const char* name) {
    return checked<T>(tensor, torch_.attr(dtype), shape, name);
  }

  float* floats(const py::object& tensor, const Shape& shape, const char* name) {
    return checked<float>(tensor, float32_, shape, name);
  }

  // A tensor (outer, inner, rows, columns) whose memory is contiguous, or is so once transposed. An
  // axis of length one among the two leading ones is broadcast.
  Matrices<const float> matrices(const py::object& tensor, Shape wanted, const char* name) {
    const Shape found = shape(tensor, 4, name);
    for (int axis : {0, 1}) wanted[axis] = found[axis] == 1 ? 1 : wanted[axis];
    const Index area = wanted[2] * wanted[3];
    const Index outer = wanted[0] == 1 ? 0 : wanted[1] * area, inner = wanted[1] == 1 ? 0 : area;
    if (tensor.attr("is_contiguous")().cast<bool>()) {
      return {floats(tensor, wanted, name), wanted[3], 1, outer, inner};
    }
    std::swap(wanted[2], wanted[3]);
    return {floats(tensor.attr("mT"), wanted, name), 1, wanted[3], outer, inner};
  }

  // An optional argument is None, and an unwanted result is an empty tensor.
  float* optional(const py::object& tensor, const Shape& shape, const char* name) {
    const bool absent = tensor.is_none() || ask(tensor, names_.numel).cast<Index>() == 0;
    return absent ? nullptr : floats(tensor, shape, name);
  }

  // The layers [weight, bias, ...] that start at `first`, with their gradients if there are any.
  std::vector<Layer>& layers(const Tensors& values, std::size_t first, const py::object* gradients,
                             Index inputs) {
    require(values.size() > first && (values.size() - first) % 2 == 0,
            "layers must be pairs of a weight and a bias");
    std::vector<Layer>& found = layers_.emplace_back();
    for (std::size_t i = first; i < values.size(); i += 2) {
      const Index outputs = shape(values[i], 2, "a weight")[0];
      require(inputs <= INT_MAX, "too many features");
      Layer layer{static_cast<int>(inputs), static_cast<int>(outputs)};
      layer.values = {floats(values[i], {outputs, inputs}, "a weight"),
                      floats(values[i + 1], {outputs}, "a bias"), inputs, 1};
      if (gradients) {
        layer.gradient = {floats(gradients[i - first], {outputs, inputs}, "a weight's gradient"),
                          floats(gradients[i - first + 1], {outputs}, "a bias's gradient"), inputs,
                          1};
      }
      found.push_back(layer);
      inputs = outputs;
    }
    return found;
  }

 private:
  template <class T>
  T* checked(const py::object& tensor, const py::object& dtype, const Shape& shape,
             const char* name) {
    const Names& n = names_;
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
      throw py::type_error(std::string("mno_ext: ") + name + " must be a tensor");
    }
    const py::tuple sizes = tensor.attr(n.shape);
    bool fits = sizes.size() == shape.size();
    for (std::size_t i = 0; fits && i < shape.size(); ++i)
      fits = sizes[i].cast<Index>() == shape[i];
    if (!fits) {
      fail(name, "shape " + py::str(py::tuple(py::cast(shape))).cast<std::string>(), tensor);
    }
    if (!dtype.is(tensor.attr(n.dtype)) || !place_.equal(tensor.attr(n.device)) ||
        !ask(tensor, n.is_contiguous).cast<bool>() || ask(tensor, n.is_neg).cast<bool>()) {
      const std::string type = py::str(dtype);
      fail(name, "contiguous " + type + " data on the call's device", tensor);
    }
    // Sharded training frees a tensor's storage and leaves its shape.
    Index count = 1;
    for (const Index size : shape) count *= size;
    const Index held = ask(ask(tensor, n.storage), n.nbytes).cast<Index>() / sizeof(T);
    const auto address = ask(tensor, n.data_ptr).cast<std::uintptr_t>();
    if (!address || address % alignof(T) ||
        held - ask(tensor, n.storage_offset).cast<Index>() < count) {
      fail(name, "aligned memory behind all of it", tensor);
    }
    return reinterpret_cast<T*>(address);
  }

  [[noreturn]] static void fail(const char* name, const std::string& wanted,
                                const py::object& tensor) {
    const py::str text("mno_ext: {} must have {}, got {} of shape {} on {}");
    throw py::value_error(text.format(name, wanted, tensor.attr("dtype"),
                                      py::tuple(tensor.attr("shape")), tensor.attr("device"))
                              .cast<std::string>());
  }

  const Names& names_ = Names::get();
  py::object torch_, tensor_type_, float32_, like_, place_;
  Tensors workspace_;
  std::deque<std::vector<Layer>> layers_;
};

}  // namespace mno
