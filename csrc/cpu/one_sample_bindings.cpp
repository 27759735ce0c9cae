// The objects behind python/mno_ext/models/one_sample/. Each checks its tensors once, when it is
// made, and holds them. `Watch` tells whether they are still the model's, and in the same place.
#include "../arguments.h"
#include "one_sample.h"
#include "runtime.h"

namespace mno {
namespace {

using Tensor = const py::object&;
using cpu::Doubles;

const double* doubles(Call& call, Tensor tensor, const Shape& shape, const char* name) {
  return call.pointer<const double>(tensor, "float64", shape, name);
}

Activation activation_of(int code) {
  require(code >= 0 && code <= static_cast<int>(Activation::kTanh), "unknown activation");
  return static_cast<Activation>(code);
}

// Something that points into the Python objects that it holds.
template <class T>
struct Holding {
  std::shared_ptr<T> value;
  Tensors held;
};
using Predictor = Holding<cpu::Predictor>;

template <class T>
T& value_of(const py::object& holder) {
  return *holder.cast<const Holding<T>&>().value;
}

// Where some tensors lie and how they are laid out, and for the first `compared` all their bytes.
class Watch {
 public:
  Watch(const py::tuple& context, const Tensors& tensors, std::size_t compared) {
    Call call(context);
    for (Tensor tensor : tensors) {
      Record record{tensor.attr(names_.shape), tensor.attr(names_.dtype)};
      const std::string type = py::str(record.dtype);
      const char* dtype = type.c_str() + type.find('.') + 1;
      const auto shape = record.shape.cast<Shape>();
      const auto each = tensor.attr("itemsize").cast<int>();
      require(each == 4 || each == 8, "only entries of four or eight bytes can be watched");
      if (tensor.attr(names_.nbytes).cast<Index>() == 0) {
        record.data = reinterpret_cast<void*>(ask(tensor, names_.data_ptr).cast<std::uintptr_t>());
      } else if (each == 8) {
        record.data = call.pointer<std::uint64_t>(tensor, dtype, shape, "a weight");
      } else {
        record.data = call.pointer<std::uint32_t>(tensor, dtype, shape, "a weight");
      }
      if (record.data && records_.size() < compared) {
        record.bytes.assign(static_cast<const char*>(record.data),
                            tensor.attr(names_.nbytes).cast<std::size_t>());
      }
      records_.push_back(std::move(record));
    }
  }

  // Also whether the dicts and lists in `containers` hold the very objects in `contents`, which has
  // each one's keys and values or items, and then the container itself to mark the end. The
  // caller keeps these lists, so that Python's collector can see cycles through them.
  bool holds(const py::list& containers, const py::list& contents, const py::list& tensors) const {
    Py_ssize_t next = 0;
    const auto is_next = [&](PyObject* object) {
      return next < PyList_GET_SIZE(contents.ptr()) &&
             PyList_GET_ITEM(contents.ptr(), next++) == object;
    };
    for (const py::handle container : containers) {
      PyObject *key, *value, *all = container.ptr();
      for (Py_ssize_t at = 0; PyDict_Check(all) && PyDict_Next(all, &at, &key, &value);) {
        if (!is_next(key) || !is_next(value)) return false;
      }
      for (Py_ssize_t at = 0; PyList_Check(all) && at < PyList_GET_SIZE(all); ++at) {
        if (!is_next(PyList_GET_ITEM(all, at))) return false;
      }
      if (!is_next(all)) return false;
    }
    require(tensors.size() == records_.size(), "one tensor for each that is watched");
    const Record* record = records_.data();
    for (const py::handle tensor : tensors) {
      const auto address = ask(tensor, names_.data_ptr).cast<std::uintptr_t>();
      if (address != reinterpret_cast<std::uintptr_t>(record->data) ||
          !record->dtype.is(tensor.attr(names_.dtype)) ||
          !record->shape.equal(tensor.attr(names_.shape)) ||
          !ask(tensor, names_.is_contiguous).cast<bool>() ||
          record->bytes !=
              std::string_view(static_cast<const char*>(record->data), record->bytes.size())) {
        return false;
      }
      ++record;
    }
    return true;
  }

 private:
  struct Record {
    py::object shape, dtype;
    const void* data;
    std::string bytes;
  };

  const Names& names_ = Names::get();
  std::vector<Record> records_;
};

// The rows of `in` and `out` are the shift, the scale and the knee.
Holding<cpu::Units> units(Index tasks, const std::array<Doubles, 3>& in,
                          const std::array<Doubles, 3>& out, const Doubles& radial,
                          const Doubles& growth, const Doubles& signs, double clip) {
  const std::size_t inputs = in[0].size(), channels = signs.size();
  for (int row = 0; row < 3; ++row) {
    require(in[row].size() == inputs && out[row].size() == channels, "a scaling is ragged");
  }
  require(tasks >= 0 && tasks <= static_cast<Index>(inputs), "alpha is only a part of the inputs");
  require(radial.empty() || radial.size() == inputs, "one radial weight for each input");
  require(growth.empty() || growth.size() == (2 + inputs) * channels ||
              growth.size() == (2 + inputs + tasks * tasks) * channels,
          "the growth of the amplitude has the wrong size");
  return {std::make_shared<cpu::Units>(cpu::Units{
      tasks, {in[0], in[1], in[2]}, {out[0], out[1], out[2]}, radial, growth, {signs, clip}})};
}

void require_sizes(const cpu::Units& units, std::size_t inputs, std::size_t channels) {
  require(units.in.shift.size() == inputs && units.out.shift.size() == channels,
          "the branches do not have the model's inputs and channels");
}

// The layers are [weight, bias, ...], and `last` is the trunk's last. `indices` (3, nnz) or None
// says where theta has its values.
Holding<cpu::NetworkBranches> network_branches(const py::tuple& context, const Tensors& left,
                                               const Tensors& right, const Tensors& last,
                                               Tensor theta, Tensor indices, Index channels,
                                               int activation) {
  Call call(context);
  const auto layers = [&](const Tensors& of) {
    if (of.empty()) return std::vector<Layer>();
    return call.layers(of, 0, nullptr, Call::shape(of[0], 2, "a weight")[1]);
  };
  const Layer head = layers(last).at(0);
  require(channels > 0 && head.outputs % channels == 0, "each channel needs the same rank");
  cpu::NetworkBranches own{
      layers(left), layers(right), activation_of(activation), head.outputs / channels,
      channels,     head.inputs};
  own.head = head.values.weight;
  own.bias = head.values.bias;
  const Shape ranks{own.outputs(own.left), own.outputs(own.right), own.rank};
  if (indices.is_none()) {
    own.theta = call.floats(theta, ranks, "theta");
  } else {
    const Index count = Call::shape(indices, 2, "indices")[1];
    const Index* at = call.pointer<const Index>(indices, "int64", {3, count}, "indices");
    for (Index i = 0; i < 3 * count; ++i) {
      require(at[i] >= 0 && at[i] < ranks[i / count], "a sparse index is out of range");
    }
    for (Index i = 0; i < count; ++i)
      own.terms.push_back({at[i], at[count + i], at[2 * count + i]});
    own.theta = call.optional(theta, {count}, "theta");
  }
  return {std::make_shared<cpu::NetworkBranches>(std::move(own)),
          {py::cast(left), py::cast(right), py::cast(last), theta}};
}

// x (1, J, d), the layers and the frequencies are those of the point stage.
Predictor network_at(const py::tuple& context, const py::object& branches, const py::object& units,
                     Tensor x, const Tensors& layers, Tensor frequencies) {
  Call call(context);
  const auto& own = value_of<cpu::NetworkBranches>(branches);
  require_sizes(value_of<cpu::Units>(units), own.inputs(own.left) + own.inputs(own.right),
                own.channels);
  const Shape where = Call::shape(x, 3, "x");
  Network net{1, 1, where[1], 1, static_cast<int>(where[2])};
  net.x = call.floats(x, {1, where[1], where[2]}, "x");
  if (!frequencies.is_none()) {
    net.frequency_count = static_cast<int>(Call::shape(frequencies, 2, "frequencies")[0]);
    net.frequencies = call.floats(frequencies, {net.frequency_count, net.dim}, "frequencies");
  }
  net.activation = own.activation;
  const auto& hidden = call.layers(layers, 0, nullptr, net.dim + Index{2} * net.frequency_count);
  require(hidden.back().outputs == own.width, "the trunk's last two layers do not fit");
  return {std::make_shared<cpu::NetworkPredictor>(own, value_of<cpu::Units>(units), net, hidden,
                                                  call.threads),
          {branches, units, x, py::cast(layers), frequencies}};
}

// A kernel's settings, its factors, its theta, and the ends of its channels and modes.
using KernelTerm = std::tuple<py::object, py::object, py::object, Index, Index, Index, Index>;

Holding<cpu::KernelBranches> kernel_branches(const py::tuple& context, Tensor reading, Tensor axes,
                                             Tensor centres, Tensor mean,
                                             const std::vector<KernelTerm>& terms) {
  Call call(context);
  const Shape read = Call::shape(axes, 2, "axes"), outputs = Call::shape(mean, 2, "mean");
  const Index runs = Call::shape(centres, 2, "centres")[0], columns = read[1];
  cpu::KernelBranches own{read[0], columns, outputs[0], outputs[1]};
  own.reading = doubles(call, reading, {3, read[0]}, "reading");
  own.axes = doubles(call, axes, read, "axes");
  own.mean = doubles(call, mean, outputs, "mean");
  Tensors held{reading, axes, mean};
  for (const auto& [settings, factors, theta, c0, c1, m0, m1] : terms) {
    require(0 <= c0 && c0 < c1 && c1 <= outputs[0] && 0 <= m0 && m0 < m1 && m1 <= outputs[1],
            "a kernel's channels or modes are out of range");
    const Index count = Call::shape(factors, 2, "factors")[0];
    const Index size = cpu::RunKernel::settings_size(columns, count);
    cpu::RunKernel kernel(doubles(call, centres, {runs, columns}, "centres"), runs, columns,
                          doubles(call, settings, {size}, "settings"),
                          doubles(call, factors, {count, columns + 2}, "factors"), count);
    const double* values = doubles(call, theta, {runs, (c1 - c0) * (m1 - m0)}, "theta");
    own.terms.push_back({std::move(kernel), values, c0, c1, m0, m1});
    held.push_back(theta);
  }
  return {std::make_shared<cpu::KernelBranches>(std::move(own)), held};
}

// Entries that are each below `count`.
Shape read_indices(Call& call, Tensor tensor, const Shape& shape, Index count) {
  const Index size = tensor.attr("numel")().cast<Index>();
  if (size == 0) return {};
  const Index* first = call.pointer<const Index>(tensor, "int64", shape, "indices");
  for (Index i = 0; i < size; ++i)
    require(first[i] >= 0 && first[i] < count, "an index is out of range");
  return Shape(first, first + size);
}

// `nodes` and `weights` are (J, k), in a mesh of so many nodes.
cpu::Stencils read_stencils(Call& call, Tensor nodes, Tensor weights, Index mesh) {
  const Shape shape = Call::shape(nodes, 2, "nodes");
  const Shape numbers = read_indices(call, nodes, shape, mesh);
  cpu::Stencils own{shape[0], shape[1]};
  std::vector<std::int32_t> places(mesh);
  for (const Index node : numbers) places[node] = 1;
  for (Index node = 0; node < mesh; ++node) {
    if (std::exchange(places[node], own.nodes.size())) own.nodes.push_back(node);
  }
  for (const Index node : numbers) own.places.push_back(places[node]);
  const double* values = doubles(call, weights, shape, "weights");
  own.weights.assign(values, values + numbers.size());
  return own;
}

Predictor kernel_at(const py::tuple& context, const py::object& branches, const py::object& units,
                    Tensor table, Tensor offsets, Tensor nodes, Tensor weights,
                    double largest_log) {
  Call call(context);
  const auto own = std::make_shared<cpu::KernelPredictor>();
  own->branches = &value_of<cpu::KernelBranches>(branches);
  own->units = &value_of<cpu::Units>(units);
  own->inputs = own->branches->inputs;
  own->channels = own->branches->channels;
  require_sizes(*own->units, own->inputs, own->channels);
  const Index mesh = Call::shape(table, 3, "table")[0];
  own->table = doubles(call, table, {mesh, own->channels, own->branches->size}, "table");
  own->offsets = doubles(call, offsets, {own->channels}, "offsets");
  own->largest_log = largest_log;
  own->stencils = read_stencils(call, nodes, weights, mesh);
  own->points = own->stencils.points;
  return {own, {branches, units, table, offsets}};
}

// The shape, `leading` and the tilt, then the buffers columns, others, slots and table.
using RingParts = std::tuple<Shape, Index, double, py::object, py::object, py::object, py::object>;

Predictor modal_at(const py::tuple& context, const py::object& units,
                   const std::optional<RingParts>& ring, Tensor centre, const Tensors& layers,
                   int activation, Tensor axes, Tensor head, Tensor table, Tensor nodes,
                   Tensor weights, bool is_frozen) {
  Call call(context);
  const auto own = std::make_shared<cpu::ModalPredictor>();
  Tensors held{units, centre, py::cast(layers), axes, head, table};
  own->units = &value_of<cpu::Units>(units);
  own->inputs = own->units->in.shift.size();
  own->channels = own->units->out.shift.size();
  const Index rows = Call::shape(table, 3, "table")[0];
  Shape slots;
  if (ring) {
    const auto& [shape, leading, tilt, columns, others, places, gains] = *ring;
    const Shape fields = Call::shape(columns, 2, "columns");
    Index left = fields[1];
    for (const Index length : shape) left = length > 0 && left % length == 0 ? left / length : 0;
    require(left == 1 && rows % fields[1] == 0 && 0 < leading && leading <= fields[0],
            "the ring's sizes do not fit");
    own->ring = {shape,
                 read_indices(call, columns, fields, own->inputs),
                 read_indices(call, others, {static_cast<Index>(py::len(others))}, own->inputs),
                 fields[1],
                 leading,
                 tilt,
                 doubles(call, gains, {2, fields[0], fields[1]}, "the ring's table")};
    slots = read_indices(call, places, Call::shape(places, 1, "slots"), rows);
    held.push_back(gains);
  }
  const Index inputs = ring ? own->ring->outputs() : own->inputs;
  own->centre = call.floats(centre, {inputs}, "centre");
  if (!axes.is_none()) {
    require(!ring, "a model that is affine in u has no ring");
    own->rank = Call::shape(axes, 2, "axes")[1];
    own->axes = call.floats(axes, {inputs - own->units->tasks, own->rank}, "axes");
  }
  own->layers = call.layers(layers, 0, nullptr, own->rank ? own->units->tasks : inputs);
  own->activation = activation_of(activation);
  own->is_frozen = is_frozen;
  own->modes = Call::shape(head, 3, "head")[0];
  own->head =
      call.floats(head, {own->modes, own->rank + 1, own->layers.back().outputs + Index{1}}, "head");
  own->table = call.floats(table, {rows, own->channels, 1 + own->modes}, "table");
  own->stencils = read_stencils(call, nodes, weights, ring ? slots.size() : rows);
  own->points = own->stencils.points;
  for (const Index node : own->stencils.nodes) {
    const Index slot = ring ? slots[node] : node, place = ring ? slot % own->ring->size : 0;
    own->slots.emplace_back(slot - place, place);
  }
  return {own, held};
}

Predictor mean_of(const Tensors& members, const std::vector<Doubles>& shares, const Doubles& signs,
                  double clip) {
  const auto own = std::make_shared<cpu::MeanPredictor>();
  const cpu::Predictor& first = value_of<cpu::Predictor>(members.at(0));
  own->inputs = first.inputs;
  own->channels = signs.size();
  own->points = first.points;
  for (std::size_t i = 0; i < members.size(); ++i) {
    cpu::Predictor& member = value_of<cpu::Predictor>(members[i]);
    require(member.inputs == own->inputs && member.channels == own->channels &&
                member.points == own->points && shares.at(i).size() == signs.size(),
            "the members and shares of a mean must have the same sizes");
    own->members.push_back(&member);
  }
  own->shares = shares;
  own->limits = {signs, clip};
  return {own, members};
}

// A predictor, for arguments like those that it was made with.
class Prediction {
 public:
  // `arguments` are alpha, u or both, and then x. Each result is like `output`.
  Prediction(const py::tuple& context, const Predictor& predictor, const Tensors& arguments,
             Tensor output)
      : context_(context), predictor_(predictor), output_(output), result_(output) {
    Call call(context);
    Index inputs = 0;
    for (Tensor each : arguments) inputs += layouts_.emplace_back(each).size;
    require(!layouts_.empty() && inputs - layouts_.back().size == predictor.value->inputs &&
                result_.size == predictor.value->channels * predictor.value->points,
            "the arguments or the output are not those of one sample");
    x_ = layouts_.back().bytes(call, arguments.back());
    empty_like_ = py::module_::import("torch").attr("empty_like");
  }

  // The output, or None if these are other points.
  py::object run(const py::args& arguments) const {
    Call call(context_);
    const std::size_t last = layouts_.size() - 1;
    require(arguments.size() == layouts_.size(), "the arguments are not like the first ones");
    if (layouts_[last].bytes(call, arguments[last]) != x_) return py::none();
    Doubles row;
    for (std::size_t i = 0; i < last; ++i) {
      layouts_[i].visit(call, arguments[i], [&](const auto* values) {
        row.insert(row.end(), values, values + layouts_[i].size);
      });
    }
    py::object result = empty_like_(output_);
    result_.visit(call, result, [&](auto* out) {
      py::gil_scoped_release release;
      cpu::Predictor& own = *predictor_.value;
      Doubles y(result_.size);
      cpu::parallel(1, [&](Index) { own.run(row.data(), y.data()); });
      for (Index c = 0; c < own.channels; ++c) {
        for (Index j = 0; j < own.points; ++j) out[j * own.channels + c] = y[c * own.points + j];
      }
    });
    return result;
  }

 private:
  // The shape of a tensor of float32 or float64.
  struct Layout {
    explicit Layout(Tensor tensor)
        : shape(tensor.attr("shape").cast<Shape>()),
          size(tensor.attr("numel")().cast<Index>()),
          is_wide(tensor.attr("itemsize").cast<int>() == 8) {}

    template <class Visit>
    void visit(Call& call, Tensor tensor, Visit visit) const {
      if (is_wide) return visit(call.pointer<double>(tensor, "float64", shape, "an argument"));
      visit(call.floats(tensor, shape, "an argument"));
    }

    std::string_view bytes(Call& call, Tensor tensor) const {
      std::string_view found;
      visit(call, tensor, [&](const auto* values) {
        found = {reinterpret_cast<const char*>(values), size * sizeof(*values)};
      });
      return found;
    }

    Shape shape;
    Index size;
    bool is_wide;
  };

  py::tuple context_;
  Predictor predictor_;
  py::object output_, empty_like_;
  Layout result_;
  std::vector<Layout> layouts_;
  std::string x_;
};

}  // namespace

void bind_one_sample(py::module_& module) {
  using Context = const py::tuple&;
  py::class_<Watch>(module, "Watch")
      .def(py::init<Context, const Tensors&, std::size_t>())
      .def("holds", &Watch::holds);
  py::class_<Holding<cpu::Units>>(module, "Units");
  py::class_<Holding<cpu::NetworkBranches>>(module, "NetworkBranches");
  py::class_<Holding<cpu::KernelBranches>>(module, "KernelBranches");
  py::class_<Predictor>(module, "Predictor");
  module.def("units", units);
  module.def("network_branches", network_branches);
  module.def("network_at", network_at);
  module.def("kernel_branches", kernel_branches);
  module.def("kernel_at", kernel_at);
  module.def("modal_at", modal_at);
  module.def("mean_of", mean_of);
  py::class_<Prediction>(module, "Prediction")
      .def(py::init<Context, const Predictor&, const Tensors&, Tensor>())
      .def("run", &Prediction::run);
}

}  // namespace mno
