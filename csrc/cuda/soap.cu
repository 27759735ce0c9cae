// Arranges the optimiser's step in rounds. A round is one launch, and holds the next task of every
// tensor, so the launches count a tensor's axes and not the tensors.
#include "basis_kernel.cuh"
#include "soap_kernel.cuh"

namespace mno::cuda {
namespace {

// A Gram matrix is summed in parts of about this many fibres, but in no more parts than that.
constexpr Index kFibresPerPart = 256, kMostParts = 32;

using Rounds = std::vector<std::vector<std::pair<SoapTask, Index>>>;  // tasks, and their slices

Fibres fibres_of(Index before, Index length, Index after) {
  if (before * length * after > INT32_MAX)
    throw std::length_error("mno_ext: a tensor is too large");
  return {unsigned(before * after), unsigned(length), unsigned(after)};
}

SoapTask turning(const Turn& t, const float* matrix, bool transposed) {
  SoapTask task{SoapTask::kTurn};
  task.fibres = fibres_of(t.before, transposed ? t.to : t.from, t.after);
  task.to = transposed ? t.from : t.to;
  task.matrix = matrix, task.transposed = transposed, task.parts = 1;
  return task;
}

SoapTask summing(Index size, Index parts, SoapTask::Sink sink) {
  SoapTask task{SoapTask::kSum, sink};
  task.fibres = fibres_of(1, size, 1), task.parts = parts;
  return task;
}

Index blocks_per_slice(const SoapTask& task) {
  if (task.kind == SoapTask::kTick) return 1;
  if (task.kind == SoapTask::kSum) return ceil_div(task.fibres.size(), kSoapEntries);
  const Index rows = task.kind == SoapTask::kGram ? task.to : task.fibres.count;
  return ceil_div(rows, kSoapTile) * ceil_div(task.to, kSoapTile) * task.parts;
}

Index gram_parts(const Turn& turn) {
  return lesser(ceil_div(turn.before * turn.after, kFibresPerPart), kMostParts);
}

// A parameter's workspace: two pairs of turned tensors, then these matrices for each factor. A step
// uses that room for the parts of a Gram matrix.
enum { kReflectors, kOrder, kNewTurn, kSpare, kMatrices };

Index room_of(const SoapParameter& p, const Turn& turn) {
  return turn.factor ? p.count * turn.to * turn.to * greater<Index>(gram_parts(turn), kMatrices)
                     : 0;
}

Index room_of(const SoapParameter& p) {
  Index room = p.turns.empty() ? 0 : 4 * p.count * p.turned_size;
  for (const Turn& turn : p.turns) room += room_of(p, turn);
  return room;
}

class Planner {
 public:
  Planner(const SoapParameter& parameter, float* room) : p_(parameter), room_(room) {}

  // One step of orthogonal iteration, carrying Adam's moments over to the new bases.
  void refresh(std::vector<BasisJob>& bases, Rounds& rounds) const {
    std::vector<SoapTask> of_mean, of_square;
    for (const Turn& turn : p_.turns) {
      if (!turn.factor) continue;
      const Index n = turn.to;
      if (n > kLongestBasis) throw std::length_error("mno_ext: an axis is too long to rotate");
      const auto matrix = [&](int i) { return matrices(turn) + i * p_.count * n * n; };
      bases.push_back({turn.factor, matrix(kReflectors), matrix(kOrder), matrix(kNewTurn), int(n),
                       int(p_.count)});
      const SoapTask right = turning({n, n, n, 1}, matrix(kNewTurn), true);
      const SoapTask left = turning({1, n, n, n}, matrix(kNewTurn), true);
      chain(rounds, 0, {right}, turn.matrix, turn.matrix, matrix(kSpare));
      chain(rounds, 0, {right, left}, turn.factor, turn.factor, matrix(kReflectors));
      of_mean.push_back(turning(turn, matrix(kNewTurn), true));
      of_square.push_back(turning(turn, matrix(kOrder), true));
    }
    chain(rounds, 0, of_mean, p_.mean, p_.mean, pair(0));
    chain(rounds, 0, of_square, p_.square, p_.square, pair(1));
  }

  // Returns the first round after Adam's.
  std::size_t step(Rounds& rounds) const {
    std::vector<SoapTask> tasks;
    for (const Turn& turn : p_.turns) tasks.push_back(turning(turn, turn.matrix, false));
    if (tasks.empty()) tasks.push_back(summing(p_.size, 1, SoapTask::kAdamMove));
    const std::size_t forward = tasks.size();
    tasks.back().mean = p_.mean, tasks.back().square = p_.square;
    if (!p_.turns.empty()) {
      tasks.back().sink = SoapTask::kAdam;
      for (auto turn = p_.turns.rbegin(); turn < p_.turns.rend(); ++turn) {
        tasks.push_back(turning(*turn, turn->matrix, true));
      }
      tasks.back().sink = SoapTask::kMove;
    }
    tasks.back().decays = p_.decays;
    chain(rounds, 0, tasks, p_.gradient, p_.values, pair(0));
    return forward;
  }

  // The gradient is turned a second time, beside the step's own rounds, and whitened along every
  // axis. Each Gram matrix then takes the whitening of its own axis out again.
  void update_factors(Rounds& rounds) const {
    std::vector<SoapTask> tasks;
    for (const Turn& turn : p_.turns) {
      tasks.emplace_back(turning(turn, turn.matrix, false)).factor = turn.factor;
    }
    const float* whitened = chain(rounds, 0, tasks, p_.gradient, nullptr, pair(1));
    for (const Turn& turn : p_.turns) {
      if (!turn.factor) continue;
      SoapTask gram = turning(turn, nullptr, false);
      gram.kind = SoapTask::kGram, gram.factor = turn.factor, gram.parts = gram_parts(turn);
      const SoapTask average = summing(turn.to * turn.to, gram.parts, SoapTask::kAverage);
      chain(rounds, tasks.size(), {gram, average}, whitened, turn.factor, matrices(turn));
    }
  }

 private:
  float* pair(int i) const { return room_ + 2 * i * p_.count * p_.turned_size; }

  float* matrices(const Turn& turn) const {
    float* at = pair(2);
    for (const Turn* other = p_.turns.data(); other < &turn; ++other) at += room_of(p_, *other);
    return at;
  }

  // Each task reads what the one before wrote, in the next round. The results alternate between two
  // turned tensors from `spare` on, and the last goes to `out`, if that is given. It is returned.
  const float* chain(Rounds& rounds, std::size_t first, std::vector<SoapTask> tasks,
                     const float* in, float* out, float* spare) const {
    if (tasks.size() == 1 && in == out) {
      tasks.push_back(summing(tasks[0].fibres.size(), 1, SoapTask::kStore));
    }
    rounds.resize(greater(rounds.size(), first + tasks.size()));
    for (std::size_t i = 0; i < tasks.size(); ++i) {
      SoapTask& task = tasks[i];
      task.in = in;
      in = task.out =
          out && i + 1 == tasks.size() ? out : spare + i % 2 * p_.count * p_.turned_size;
      rounds[first + i].push_back({task, p_.count});
    }
    return in;
  }

  const SoapParameter& p_;
  float* room_;
};

void launch(const Rounds& rounds, const SoapStep& step, const Gpu& gpu, void* stream) {
  for (const auto& round : rounds) {
    for (auto next = round.begin(); next < round.end();) {
      SoapParameters parameters{{}, 0, step};
      Index blocks = 0;
      for (; next < round.end() && parameters.count < kMaxSoapTasks; ++next) {
        SoapTask& task = parameters.tasks[parameters.count++] = next->first;
        task.first_block = blocks, task.blocks_per_slice = blocks_per_slice(task);
        blocks += task.blocks_per_slice * next->second;
      }
      gpu.launch(soap_kernel, blocks, kSoapThreads, SoapWorker::kBytes, stream, parameters);
    }
  }
}

void launch(const std::vector<BasisJob>& bases, const Gpu& gpu, void* stream) {
  for (auto next = bases.begin(); next < bases.end();) {
    BasisParameters first{}, second{};
    Index matrices = 0, blocks = 0;
    for (; next < bases.end() && first.count < kMaxBases; ++next) {
      (first.jobs[first.count++] = *next).first_block = matrices;
      (second.jobs[second.count++] = *next).first_block = blocks;
      matrices += next->slices, blocks += ceil_div(next->slices * next->size, kBasisColumns);
    }
    gpu.launch(reflector_kernel, matrices, kReflectorThreads, kReflectorBytes, stream, first);
    gpu.launch(basis_kernel, blocks, kBasisThreads, 0, stream, second);
  }
}

}  // namespace

void run(const std::vector<SoapParameter>& parameters, const SoapStep& step, Context& context) {
  Index size = 1;
  for (const SoapParameter& p : parameters) size += room_of(p);
  float* room = context.allocate(size);
  std::vector<BasisJob> bases;
  Rounds refresh, rounds;
  std::size_t after_adam = 0;
  for (const SoapParameter& p : parameters) {
    const Planner planner(p, room);
    room += room_of(p);
    if (step.refresh) planner.refresh(bases, refresh);
    after_adam = greater(after_adam, planner.step(rounds));
    if (step.factor_share > 0) planner.update_factors(rounds);
  }
  rounds.resize(greater(rounds.size(), after_adam + 1));
  rounds[after_adam].push_back({{SoapTask::kTick}, 1});

  const Gpu gpu(context.device);
  launch(bases, gpu, context.stream);
  launch(refresh, step, gpu, context.stream);
  launch(rounds, step, gpu, context.stream);
}

}  // namespace mno::cuda
