#include "sample_stage.h"

#include "network.h"

namespace mno {
namespace {

using In = Matrices<const float>;
using Out = Matrices<float>;

In readable(const Out& m) {
  return {m.data, m.row_stride, m.column_stride, m.outer_stride, m.inner_stride};
}

void multiply(const std::vector<Product>& products, Context& context) {
  backend::run(products, context);
}

Index samples(const SampleStage& s) { return s.groups * s.tasks * s.inputs; }

// z or its gradient as (S, N).
Out by_sample(const SampleStage& s, float* z) {
  return s.sparse ? Out{z, 1, samples(s)} : Out{z, s.rank, 1};
}

void run_branches(const SampleStage& stage, bool backward, Context& context) {
  std::vector<Network> networks;
  for (const Branch* branch : {&stage.left, &stage.right}) {
    if (branch->network.depth == 0) continue;
    Network& net = networks.emplace_back(branch->network);
    net.backward = backward;
    if (backward) {
      net.upstream = branch->feature_gradient;
    } else {
      net.y = branch->features;
    }
  }
  run_networks(networks, context);
}

SparseSum sparse_sum(const SampleStage& s, Context& context) {
  SparseSum sum{s.groups, s.tasks,         s.inputs,        {s.axes[0], s.axes[1], s.axes[2]},
                s.theta,  s.left.features, s.right.features};
  sum.head = {s.size, s.head, s.z, s.coefficients, s.head_gradient};
  backend::arrange(sum, context);
  return sum;
}

// A run of tasks whose matrices m = sum_p l_p theta_p, each (H, N), are held at once.
// It is whole groups, or a part of one group.
struct Slab {
  const SampleStage& s;
  Index group, groups, task, tasks;  // `task` counts across groups, `tasks` within one
  float* room;

  Index count() const { return groups * tasks; }
  Index area() const { return s.right.rank * s.rank; }
  In theta() const { return {s.theta, area(), 1}; }
  In l() const { return {s.left.features + task, 1, s.groups * s.tasks}; }
  In b() const {
    return {s.right.features + group * s.inputs, 1, s.groups * s.inputs, s.inputs, 0};
  }
  Out m(float* data) const { return {data, s.rank, 1, tasks * area(), area()}; }
  Out z(float* data) const {
    const Index each = s.inputs * s.rank;
    return {data + task * each, s.rank, 1, tasks * each, each};
  }
  Product make_m() const { return {count(), area(), s.left.rank, l(), theta(), {room, area(), 1}}; }
};

// Each slab reads all of theta, which is P matrices, so it has at least that many tasks.
Index slab_tasks(const SampleStage& s) {
  const Index most = greater(backend::kContractionBudget / (s.right.rank * s.rank), s.left.rank);
  return lesser(most, s.groups * s.tasks);
}

float* slab_room(const SampleStage& s, Context& context) {
  return context.allocate(slab_tasks(s) * s.right.rank * s.rank);
}

template <class Visit>
void for_each_slab(const SampleStage& s, Context& context, Visit visit) {
  float* room = slab_room(s, context);
  const Index tasks = lesser(slab_tasks(s), s.tasks), groups = slab_tasks(s) / tasks;
  for (Index g = 0; g < s.groups; g += groups) {
    for (Index t = 0; t < s.tasks; t += tasks) {
      visit(Slab{s, g, lesser(groups, s.groups - g), g * s.tasks + t, lesser(tasks, s.tasks - t),
                 room});
    }
  }
}

void dense_forward(const SampleStage& s, Context& context) {
  for_each_slab(s, context, [&](const Slab& slab) {
    multiply({slab.make_m()}, context);
    multiply({{s.inputs, s.rank, s.right.rank, slab.b(), readable(slab.m(slab.room)), slab.z(s.z),
               slab.groups, slab.tasks}},
             context);
  });
}

// m is made again rather than kept: it is H times the size of z when each task has one input.
void dense_backward(const SampleStage& s, float* dz, float* db, Context& context) {
  float* dm = slab_room(s, context);
  const Index p = s.left.rank, h = s.right.rank;
  for_each_slab(s, context, [&](const Slab& slab) {
    const In dz_tasks = readable(slab.z(dz)), dm_flat{dm, slab.area(), 1};
    const Out db_tasks{db + slab.task * s.inputs, samples(s), 1, slab.tasks * s.inputs, s.inputs};
    const Out dl{s.left.feature_gradient + slab.task, s.groups * s.tasks, 1};
    multiply({slab.make_m(),
              {h, s.rank, s.inputs, slab.b().transposed(), dz_tasks, slab.m(dm), slab.groups,
               slab.tasks}},
             context);
    multiply({{h, s.inputs, s.rank, readable(slab.m(slab.room)), dz_tasks.transposed(), db_tasks,
               slab.groups, slab.tasks},
              {p, slab.count(), slab.area(), slab.theta(), dm_flat.transposed(), dl},
              {p, slab.area(), slab.count(), slab.l().transposed(), dm_flat,
               Out{s.theta_gradient, slab.area(), 1}, 1, 1, slab.task > 0}},
             context);
  });
}

// Writes the head's gradient, and returns that of z.
float* head_backward(const SampleStage& s, Context& context) {
  const Index count = samples(s);
  const In dc{s.coefficients, s.size, 1}, head{s.head, s.size, 1};
  float* dz = context.allocate(count * s.rank);
  multiply({s.sparse ? Product{s.rank, count, s.size, head, dc.transposed(), Out{dz, count, 1}}
                     : Product{count, s.rank, s.size, dc, head.transposed(), by_sample(s, dz)},
            {s.rank, s.size, count, readable(by_sample(s, s.z)).transposed(), dc,
             Out{s.head_gradient, s.size, 1}}},
           context);
  return dz;
}

}  // namespace

void sample_forward(const SampleStage& s, Context& context) {
  run_branches(s, false, context);
  if (s.sparse) {
    SparseSum sum = sparse_sum(s, context);
    sum.z = s.z;
    backend::run(sum, context);
    if (sum.head.size) return;
  } else {
    dense_forward(s, context);
  }
  multiply({{samples(s), s.size, s.rank, readable(by_sample(s, s.z)), In{s.head, s.size, 1},
             Out{s.coefficients, s.size, 1}}},
           context);
}

void sample_backward(const SampleStage& s, Context& context) {
  const Index count = samples(s), p = s.left.rank, h = s.right.rank;

  // Feature gradients are found for each sample, then added over the samples that share a row.
  std::vector<Sum> sums;
  float* db = s.right.feature_gradient;
  if (s.tasks > 1) {
    db = context.allocate(h * count);
    sums.push_back({db, s.right.feature_gradient, s.tasks, s.inputs, h * s.groups, s.inputs,
                    s.tasks * s.inputs, s.inputs});
  }
  if (s.sparse) {
    SparseSum sum = sparse_sum(s, context);
    if (!sum.head.size) sum.z_gradient = head_backward(s, context);
    sum.left_gradient = s.left.feature_gradient;
    sum.right_gradient = db;
    sum.value_gradient = s.theta_gradient;
    if (const Index parts = ceil_div(s.inputs, sum.run); parts > 1) {
      sum.left_gradient = context.allocate(p * sum.runs());
      sums.push_back({sum.left_gradient, s.left.feature_gradient, parts, 1, p * s.groups * s.tasks,
                      1, parts, 1});
    }
    backend::run(sum, context);
  } else {
    dense_backward(s, head_backward(s, context), db, context);
  }
  if (!sums.empty()) backend::run(sums, context);
  run_branches(s, true, context);
}

}  // namespace mno
