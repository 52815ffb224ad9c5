// The private module tailrl_kernels._C. It takes addresses and sizes that
// tailrl_kernels._backends.cpu has checked, and knows nothing of torch, so one build serves every
// torch release.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <variant>

#include "by_ids.h"
#include "dispatch.h"
#include "layouts.h"
#include "openmp.h"
#include "runtime.h"

namespace py = pybind11;

namespace tailrl {
namespace {

using Address = std::uintptr_t;
using Integers = std::vector<int64_t>;
using PyArray = std::optional<std::tuple<Address, int, int64_t, int64_t, int64_t>>;
using PyGroups = std::tuple<int64_t, int64_t, int64_t, Address, Address, PyArray>;
using PyIds = std::tuple<Address, int64_t, int64_t, PyArray>;
using PyLayout = std::variant<PyGroups, PyIds>;
using PyOutput = std::tuple<Address, int64_t, bool>;
using PyTable = std::tuple<Address, Address, int64_t>;
using PySeveral = std::tuple<PyArray, PyArray, int64_t>;
using PyOutcomes = std::tuple<PyArray, PyArray, int64_t, int64_t, Address, int64_t>;
using PyKeyStats = std::tuple<int64_t, int64_t, bool>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// Returns an output that has not been written yet, and asks for huge pages for it.
template <class T>
T* fresh(Address address, int64_t size) {
  if (address) advise_huge_pages(at<T>(address), size * sizeof(T));
  return at<T>(address);
}

Array array_of(const PyArray& array) {
  if (!array) return {};
  const auto& [data, dtype, columns, row_stride, column_stride] = *array;
  return {at<const void>(data), static_cast<DType>(dtype), columns, row_stride, column_stride};
}

Groups groups_of(const PyGroups& groups) {
  const auto& [rollouts, count, width, offsets, order, mask] = groups;
  return {rollouts, count, width, at<int64_t>(offsets), at<int64_t>(order), array_of(mask)};
}

Output output_of(const PyOutput& output) {
  const auto& [data, size, wide] = output;
  return {fresh<char>(data, size * (wide ? 8 : 4)), wide};
}

// Runs a kernel on groups or on ids. Returns whether it met a bad value, or nothing if a group is
// too large.
std::optional<bool> run(const PyArray& rewards, const PyArray& grad, const PyLayout& layout,
                        const PyOutput& out, int threads, const PerRollout& kernel) {
  if (const auto* groups = std::get_if<PyGroups>(&layout)) {
    return kernel(array_of(rewards), array_of(grad), groups_of(*groups), output_of(out), threads);
  }
  const auto& [ids, size, max_group_size, mask] = std::get<PyIds>(layout);
  const BatchByIds batch{array_of(rewards), array_of(grad), array_of(mask), at<int64_t>(ids), size,
                         max_group_size,    output_of(out)};
  return run_by_ids(batch, kernel, threads);
}

// Splits an array into its three rows, each of one key per group.
GroupExtremes extremes_of(Address address, int64_t groups, Address length_counts = 0) {
  int64_t* keys = fresh<int64_t>(address, 3 * groups);
  return {keys, keys + groups, keys + 2 * groups, at<int64_t>(length_counts)};
}

SeveralRewards several_of(const PySeveral& given) {
  const auto& [rewards, present, functions] = given;
  return {array_of(rewards), array_of(present), functions};
}

Outcomes outcomes_of(const PyOutcomes& given) {
  const auto& [log_probs, rewards, rows, width, thresholds, count] = given;
  return {array_of(log_probs), array_of(rewards), rows, width, at<double>(thresholds), count};
}

PyKeyStats tuple_of(KeyStats stats) { return {stats.count, stats.largest, stats.bad}; }

int64_t size_of(const Integers& values) { return static_cast<int64_t>(values.size()); }

// Python makes these by keyword, and keeps them for its next call.
struct NamedRankOptions {
  double floor;
  Integers ks;
  std::optional<PyTable> table;
  bool center, scale, best_of_k;

  RankOptions view() const {
    const auto [values, starts, size] = table.value_or(PyTable{});
    const WeightKind computed =
        best_of_k || !ks.empty() ? WeightKind::kBinomial : WeightKind::kHarmonic;
    return {table ? WeightKind::kTable : computed,           floor,  ks.data(), size_of(ks),
            {at<double>(values), at<int64_t>(starts), size}, center, scale,     best_of_k};
  }
};

// Defines one instruction set's kernels in its submodule. They run without the GIL.
void bind_kernels(py::module_ module, const Kernels& kernels) {
  auto def = [&](const char* name, auto function) {
    module.def(name, function, py::call_guard<py::gil_scoped_release>());
  };
  def("rank", [&](PyArray rewards, PyArray grad, PyLayout layout, const NamedRankOptions& given,
                  PyOutput out, int threads) {
    const RankOptions options = given.view();
    return run(rewards, grad, layout, out, threads,
               [&](auto& part, auto& part_grad, auto& groups, Output to, int team) {
                 return kernels.rank(part, part_grad, groups, options, to, team);
               });
  });
  def("moments", [&](PyArray rewards, PyArray grad, PyLayout layout,
                     std::tuple<int, double, double> given, PyOutput out, int threads) {
    const auto [estimator, eps, correction] = given;
    const MomentOptions options{static_cast<Estimator>(estimator), eps, correction};
    return run(rewards, grad, layout, out, threads,
               [&](auto& part, auto& part_grad, auto& groups, Output to, int team) {
                 return kernels.moments(part, part_grad, groups, options, to, team);
               });
  });
  def("cdf", [&](PyArray values, int64_t size, PyOutput out, int threads) {
    return kernels.cdf(array_of(values), size, output_of(out), threads);
  });
  def("tails", [&](PyArray rewards, PyGroups groups, Address thresholds, bool are_floats,
                   int64_t count, Address order, PyOutput out, int threads) {
    return kernels.tails(array_of(rewards), groups_of(groups),
                         {at<const void>(thresholds), are_floats, count, at<int64_t>(order)},
                         output_of(out), threads);
  });
  def("summarize", [&](PyArray values, PyGroups groups, int threads) {
    const Summary total = kernels.summarize(array_of(values), groups_of(groups), threads);
    return std::tuple(total.rollouts, total.groups, total.with_signal, total.effective, total.norm);
  });
  def("key_stats", [&](PyArray values, int64_t size, int threads) {
    return tuple_of(kernels.key_stats(array_of(values), size, threads));
  });
  def("select", [&](PyArray values, PyArray mask, int64_t size, int64_t largest,
                    const Integers& ranks, int threads) {
    Integers keys(ranks.size());
    kernels.select(array_of(values), array_of(mask), size, largest, ranks.data(), size_of(ranks),
                   keys.data(), threads);
    return keys;
  });
  def("group_extremes", [&](PyArray posteriors, PyArray lengths, PyGroups packed, Address extremes,
                            Address counts, bool wide, int threads) {
    const Groups groups = groups_of(packed);
    return tuple_of(kernels.group_extremes(array_of(posteriors), array_of(lengths), groups,
                                           extremes_of(extremes, groups.count, counts), wide,
                                           threads));
  });
  def("penalize", [&](PyArray base, PyArray lengths, PyGroups packed, Address extremes,
                      int64_t length_key, int64_t range_key, double strength, PyOutput out,
                      Address gated, int threads) {
    const Groups groups = groups_of(packed);
    return kernels.penalize(array_of(base), array_of(lengths), groups,
                            extremes_of(extremes, groups.count), {length_key, range_key, strength},
                            output_of(out), fresh<uint8_t>(gated, groups.rollouts), threads);
  });
  def("bin", [&](PyArray values, int64_t size, const Integers& edges, Address bins, Address counts,
                 Address table, PyOutput out, int threads) {
    kernels.bin(array_of(values), size, edges.data(), size_of(edges), fresh<int64_t>(bins, size),
                at<int64_t>(counts), at<double>(table), output_of(out), threads);
  });
  def("broadcast", [&](PyArray advantages, PyArray mask, int64_t rows, int64_t tokens, PyOutput out,
                       int threads) {
    return kernels.broadcast(array_of(advantages), array_of(mask), rows, tokens, output_of(out),
                             threads);
  });
  def("square_totals",
      [&](PyArray values, PyArray mask, int64_t size, Address totals, int threads) {
        kernels.square_totals(array_of(values), array_of(mask), size, at<SquareTotals>(totals),
                              threads);
      });
  def("multiply", [&](PyArray values, PyArray mask, int64_t size, double unit, double gain,
                      PyOutput out, int threads) {
    kernels.multiply(array_of(values), array_of(mask), size, unit, gain, output_of(out), threads);
  });
  def("deviation_totals", [&](PySeveral given, PyGroups groups, Address totals, int threads) {
    kernels.deviation_totals(several_of(given), groups_of(groups), at<SquareTotals>(totals),
                             threads);
  });
  def("combine", [&](PySeveral given, PyGroups groups, const std::vector<double>& units,
                     const std::vector<double>& gains, bool center, PyOutput out, int threads) {
    kernels.combine(several_of(given), groups_of(groups), {units.data(), gains.data(), center},
                    output_of(out), threads);
  });
  def("mean_probability", [&](PyArray log_probs, PyGroups groups, PyOutput out, int threads) {
    return kernels.mean_probability(array_of(log_probs), groups_of(groups), output_of(out),
                                    threads);
  });
  def("likelihood",
      [&](PyOutcomes given, double floor, Address results, PyOutput gradient, int threads) {
        kernels.likelihood(outcomes_of(given), floor, at<double>(results), output_of(gradient),
                           threads);
      });
  def("bin_masses", [&](PyOutcomes given, bool wide, Address by_block, int threads) {
    kernels.bin_masses(outcomes_of(given), wide, at<double>(by_block), threads);
  });
  def("spread_bins",
      [&](PyOutcomes given, Address masses, Address grad, PyOutput out, int threads) {
        kernels.spread_bins(outcomes_of(given), at<double>(masses), at<double>(grad),
                            output_of(out), threads);
      });
}

}  // namespace
}  // namespace tailrl

PYBIND11_MODULE(_C, module) {
  using namespace tailrl;
  using namespace py::literals;
  find_openmp();
  py::class_<NamedRankOptions>(module, "RankOptions")
      .def(py::init<double, Integers, std::optional<PyTable>, bool, bool, bool>(), py::kw_only(),
           "floor"_a = 0.0, "ks"_a = Integers(), "table"_a = py::none(), "center"_a = false,
           "scale"_a = false, "best_of_k"_a = false);
  py::dict instruction_sets;
  for (const auto& [name, kernels] : usable_kernels()) {
    py::module_ submodule = module.def_submodule(name.c_str());
    bind_kernels(submodule, *kernels);
    instruction_sets[name.c_str()] = submodule;
  }
  module.attr("outcomes_per_block") = kOutcomesPerBlock;
  module.attr("short_lengths") = kShortLengths;
  module.attr("instruction_sets") = instruction_sets;

  module.def(
      "offsets_are_valid",
      [](Address offsets, int64_t groups, int64_t rollouts, int64_t max_group_size) {
        return offsets_are_valid(at<int64_t>(offsets), groups, rollouts, max_group_size);
      },
      py::call_guard<py::gil_scoped_release>());
  for (const auto& named : {std::pair("find_runs", &find_runs), {"sort_by_id", &sort_by_id}}) {
    module.def(
        named.first,
        [group = named.second](Address ids, int64_t size, Address out, Address offsets,
                               int threads) {
          return group(at<int64_t>(ids), size, at<int64_t>(out), at<int64_t>(offsets), threads);
        },
        py::call_guard<py::gil_scoped_release>());
  }
}
