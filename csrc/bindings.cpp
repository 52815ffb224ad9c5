// The private module tailrl_kernels._C. A function of the library is one call here, which takes the
// tensors that tailrl_kernels._backends.cpu has checked and the results that it has allocated.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <tuple>

#include "by_ids.h"
#include "dispatch.h"
#include "gate.h"
#include "inspector.h"
#include "layouts.h"
#include "openmp.h"
#include "scaling.h"
#include "tables.h"
#include "tensors.h"

namespace tailrl {
namespace {

using Integers = std::vector<int64_t>;

// Defines a function that runs without the GIL, once its arguments have been read.
template <class Function>
void define(py::module_& module, const char* name, Function function) {
  module.def(name, std::move(function), py::call_guard<py::gil_scoped_release>());
}

template <class T>
int64_t size_of(const std::vector<T>& values) {
  return static_cast<int64_t>(values.size());
}

// Gives a call with a bad layout its result. Returns true, as a kernel does for a bad value.
bool refuse(const Result& out) {
  out.fill_with_nan();
  return true;
}

// Runs a kernel that has a result for each rollout. Returns whether anything was bad.
bool per_rollout(const Tensor& rewards, const Tensor& grad, const Layout& layout, const Result& out,
                 int threads, const PerRollout& kernel) {
  const GroupArguments given = layout.of(rewards.rows);
  if (given.kind == GroupsBy::kIds) {
    const BatchByIds batch{rewards.array,    grad.array,           given.mask,  given.index,
                           given.index_size, given.max_group_size, out.output()};
    const std::optional<bool> bad = run_by_ids(batch, kernel, threads);
    return bad ? *bad : refuse(out);
  }
  const Grouping grouping(given, threads);
  if (!grouping.is_valid) return refuse(out);
  return kernel(rewards.array, grad.array, grouping.groups, out.output(), threads);
}

// Runs kernel(groups, out), which has a row of results for each group. allocate(groups) makes the
// tensor for them. Returns that, and whether anything was bad.
template <class Kernel>
py::tuple per_group(const Tensor& rewards, const Layout& layout, py::handle allocate, int threads,
                    Kernel kernel) {
  std::optional<Grouping> grouping;
  {
    const py::gil_scoped_release released;
    grouping.emplace(layout.of(rewards.rows), threads);
  }
  const py::object result = allocate(grouping->groups.count);
  Result out;
  out.read(result);
  bool bad;
  {
    const py::gil_scoped_release released;
    bad = grouping->is_valid ? kernel(grouping->groups, out.output()) : refuse(out);
    grouping->order_by_id(out.data, out.bytes, threads);
  }
  return py::make_tuple(result, bad);
}

void bind_advantages(py::module_& module, const Kernels& kernels) {
  auto rank = [&kernels](const Tensor& rewards, const Tensor& grad, const Layout& layout,
                         const RankOptions& options, const Result& out, int threads) {
    return per_rollout(rewards, grad, layout, out, threads,
                       [&](auto& part, auto& part_grad, auto& groups, Output to, int team) {
                         return kernels.rank(part, part_grad, groups, options, to, team);
                       });
  };
  define(module, "harmonic_rank",
         [=](const Tensor& rewards, const Tensor& grad, const Layout& layout, double floor,
             bool center, bool scale, const Result& out, int threads) {
           const RankOptions options{
               WeightKind::kHarmonic, floor, nullptr, 0, {}, center, scale, false};
           return rank(rewards, grad, layout, options, out, threads);
         });
  define(module, "binomial_rank",
         [=](const Tensor& rewards, const Tensor& grad, const Layout& layout, int64_t k,
             bool center, bool scale, const Result& out, int threads) {
           const RankOptions options{WeightKind::kBinomial, 0, &k, 1, {}, center, scale, false};
           return rank(rewards, grad, layout, options, out, threads);
         });
  define(
      module, "table_rank",
      [=](const Tensor& rewards, const Tensor& grad, const Layout& layout, const Contiguous& values,
          const Contiguous& starts, bool center, bool scale, const Result& out, int threads) {
        const WeightTable table{values.as<double>(), starts.as<int64_t>(), starts.size};
        const RankOptions options{WeightKind::kTable, 0, nullptr, 0, table, center, scale, false};
        return rank(rewards, grad, layout, options, out, threads);
      });
  define(module, "moments",
         [&](const Tensor& rewards, const Tensor& grad, const Layout& layout, int estimator,
             double eps, double correction, const Result& out, int threads) {
           const MomentOptions options{static_cast<Estimator>(estimator), eps, correction};
           return per_rollout(rewards, grad, layout, out, threads,
                              [&](auto& part, auto& part_grad, auto& groups, Output to, int team) {
                                return kernels.moments(part, part_grad, groups, options, to, team);
                              });
         });
  define(module, "broadcast",
         [&](const Tensor& advantages, const Tensor& mask, const Result& out, int threads) {
           const auto [rows, tokens] = mask.rows;
           return rows * tokens > 0 && kernels.broadcast(advantages.array, mask.array, rows, tokens,
                                                         out.output(), threads);
         });
  define(module, "broadcast_backward",
         [&](const Tensor& grad, const Tensor& mask, const Result& out, int threads) {
           const auto [rows, tokens] = mask.rows;
           kernels.broadcast_backward(grad.array, mask.array, rows, tokens, out.output(), threads);
         });
}

void bind_measures(py::module_& module, const Kernels& kernels) {
  module.def("best_of_k", [&](const Tensor& rewards, const Layout& layout, const Integers& ks,
                              py::handle allocate, int threads) {
    const RankOptions options{
        WeightKind::kBinomial, 0, ks.data(), size_of(ks), {}, false, false, true};
    return per_group(rewards, layout, allocate, threads, [&](const Groups& groups, Output out) {
      return kernels.rank(rewards.array, Array{}, groups, options, out, threads);
    });
  });
  module.def("tails", [&](const Tensor& rewards, const Layout& layout, const Contiguous& levels,
                          bool are_floats, double largest, const Contiguous& order,
                          py::handle allocate, int threads) {
    const Thresholds thresholds{levels.data, are_floats, levels.size, order.as<int64_t>()};
    const double* const floats = levels.as<double>();
    auto is_good = [=](double level) { return std::fabs(level) <= largest; };
    const bool has_bad_level = are_floats && !std::all_of(floats, floats + levels.size, is_good);
    return per_group(rewards, layout, allocate, threads, [&](const Groups& groups, Output out) {
      return kernels.tails(rewards.array, groups, thresholds, out, threads) || has_bad_level;
    });
  });
  define(module, "summarize", [&](const Tensor& values, const Layout& layout, int threads) {
    const Grouping grouping(layout.of(values.rows), threads);
    const Summary total = grouping.is_valid
                              ? kernels.summarize(values.array, grouping.groups, threads)
                              : Summary{0, 0, 0, 0, NAN};
    return std::tuple(total.rollouts, total.groups, total.with_signal, total.effective, total.norm);
  });
}

void bind_rlcpr(py::module_& module, const Kernels& kernels) {
  // Returns nothing for a bad layout.
  define(module, "apply_gate",
         [&](const Tensor& posteriors, const Tensor& lengths, const Tensor& base,
             const Layout& layout, Threshold length, Threshold range, double strength,
             const Result& out, const Result& gated, int threads) {
           using Three = std::tuple<int64_t, int64_t, int64_t>;
           std::optional<std::tuple<bool, bool, Three, Three>> found;
           const Grouping grouping(layout.of(posteriors.rows), threads);
           if (!grouping.is_valid) return found;
           const GateInputs given{posteriors.array, lengths.array, base.array,
                                  length,           range,         strength};
           const auto [is_written, bad, l, r] = apply_gate(
               kernels, given, grouping.groups, out.output(), gated.as<uint8_t>(), threads);
           found = {is_written, bad, {l.count, l.below, l.above}, {r.count, r.below, r.above}};
           return found;
         });
  // Returns the key of each group's range, that of the longest length, and whether anything was
  // bad.
  module.def("gate_keys", [&](const Tensor& posteriors, const Tensor& lengths, const Layout& layout,
                              const Result& counts, bool wide, py::handle allocate, int threads) {
    int64_t longest = kNoKey;
    auto run = [&](const Groups& groups, Output out) {
      auto* const keys = static_cast<int64_t*>(out.data);
      Scratch storage;
      auto* const others = static_cast<int64_t*>(storage.reserve(2 * groups.count * sizeof *keys));
      const GroupExtremes extremes{others, others + groups.count, keys, counts.as<int64_t>()};
      const KeyStats stats =
          kernels.group_extremes(posteriors.array, lengths.array, groups, extremes, wide, threads);
      longest = stats.largest;
      return stats.bad;
    };
    const py::tuple found = per_group(posteriors, layout, allocate, threads, run);
    return py::make_tuple(found[0], longest, found[1]);
  });
  define(module, "mean_probability",
         [&](const Tensor& log_probs, const Layout& layout, const Result& out, int threads) {
           const Grouping rows(layout.of(log_probs.rows), threads);
           return kernels.mean_probability(log_probs.array, rows.groups, out.output(), threads);
         });
}

void bind_entropies(py::module_& module, const Kernels& kernels) {
  define(module, "cdf", [&](const Tensor& values, const Result& out, int threads) {
    const int64_t size = values.rows.size();
    return size > 0 && kernels.cdf(values.array, size, out.output(), threads);
  });
  // Returns the keys of ascending ranks, or nothing if a value is bad.
  define(module, "select",
         [&](const Tensor& values, const Integers& ranks, int threads) -> std::optional<Integers> {
           const int64_t size = values.rows.size();
           const KeyStats stats = kernels.key_stats(values.array, size, threads);
           if (stats.bad) return {};
           Integers keys(ranks.size());
           if (keys.empty()) return keys;
           kernels.select(values.array, Array{}, size, stats.largest, ranks.data(), size_of(ranks),
                          keys.data(), threads);
           return keys;
         });
  define(module, "write_bins",
         [&](const Tensor& values, const Integers& edges, const Result& bins, int threads) {
           kernels.bin(values.array, values.rows.size(), edges.data(), size_of(edges),
                       bins.as<int64_t>(), nullptr, nullptr, {}, threads);
         });
  define(module, "count_bins", [&](const Tensor& values, const Integers& edges, int threads) {
    Integers counts(edges.size() + 1);
    kernels.bin(values.array, values.rows.size(), edges.data(), size_of(edges), nullptr,
                counts.data(), nullptr, {}, threads);
    return counts;
  });
  define(module, "look_up_bins",
         [&](const Tensor& values, const Integers& edges, const std::vector<double>& table,
             const Result& out, int threads) {
           kernels.bin(values.array, values.rows.size(), edges.data(), size_of(edges), nullptr,
                       nullptr, table.data(), out.output(), threads);
         });
}

SeveralRewards several_of(const Tensor& rewards, const Tensor& present) {
  return {rewards.array, present.array, rewards.rows.width};
}

void bind_scales(py::module_& module, const Kernels& kernels) {
  define(module, "square_totals",
         [&](const Tensor& values, const Tensor& mask, const Result& totals, int threads) {
           kernels.square_totals(values.array, mask.array, values.rows.size(),
                                 totals.as<SquareTotals>(), threads);
         });
  define(module, "rescale",
         [&](const Tensor& values, const Tensor& mask, const Contiguous& scale, const Result& out,
             int threads) {
           return rescale(kernels, values.array, mask.array, values.rows.size(), scale.as<Scale>(),
                          out.output(), threads);
         });
  define(module, "rescale_backward",
         [&](const Tensor& values, const Tensor& mask, const Tensor& grad, const Result& out,
             int threads) {
           rescale_backward(kernels, values.array, mask.array, grad.array, values.rows.size(),
                            out.output(), threads);
         });
  // Returns whether the layout is bad.
  define(module, "deviation_totals",
         [&](const Tensor& rewards, const Tensor& present, const Layout& layout,
             const Result& totals, int threads) {
           const Grouping grouping(layout.of(rewards.rows_of_vectors), threads);
           if (!grouping.is_valid) return true;
           kernels.deviation_totals(several_of(rewards, present), grouping.groups,
                                    totals.as<SquareTotals>(), threads);
           return false;
         });
  define(module, "combine",
         [&](const Tensor& rewards, const Tensor& present, const Layout& layout,
             const Contiguous& scales, const Contiguous& weights, bool center, const Result& out,
             int threads) {
           const Grouping grouping(layout.of(rewards.rows_of_vectors), threads);
           const WeightedSum how{scales.as<Scale>(), weights.as<double>(), center};
           const bool bad =
               !grouping.is_valid || combine(kernels, several_of(rewards, present), grouping.groups,
                                             how, out.output(), threads);
           return bad && refuse(out);
         });
  define(module, "combine_backward",
         [&](const Tensor& rewards, const Tensor& present, const Tensor& grad, const Layout& layout,
             const Contiguous& weights, bool center, const Result& out, int threads) {
           const Grouping grouping(layout.of(rewards.rows_of_vectors), threads);
           if (!grouping.is_valid) return out.fill_with_nan();
           combine_backward(kernels, several_of(rewards, present), grad.array, grouping.groups,
                            {nullptr, weights.as<double>(), center}, out.output(), threads);
         });
}

Outcomes outcomes_of(const Tensor& log_probs, const Tensor& rewards, const void* edges,
                     int64_t count) {
  const auto [rows, width] = log_probs.rows;
  return {log_probs.array, rewards.array, rows, width, static_cast<const double*>(edges), count};
}

void bind_likelihood(py::module_& module, const Kernels& kernels) {
  define(module, "likelihood",
         [&](const Tensor& log_probs, const Tensor& rewards, double floor, double tolerance,
             const Result& values, const Result& gradient, int threads) {
           return kernels.likelihood(outcomes_of(log_probs, rewards, nullptr, 0), floor, tolerance,
                                     values.as<double>(), gradient.output(), threads);
         });
  define(module, "bin_masses",
         [&](const Tensor& log_probs, const Tensor& rewards, const Contiguous& edges, bool wide,
             const Result& by_block, int threads) {
           kernels.bin_masses(outcomes_of(log_probs, rewards, edges.data, edges.size), wide,
                              by_block.as<double>(), threads);
         });
  define(module, "spread_bins",
         [&](const Tensor& log_probs, const Tensor& rewards, const Contiguous& edges,
             const Contiguous& masses, const Contiguous& grad, const Result& out, int threads) {
           kernels.spread_bins(outcomes_of(log_probs, rewards, edges.data, edges.size),
                               masses.as<double>(), grad.as<double>(), out.output(), threads);
         });
}

// Defines what needs no kernel.
void bind_helpers(py::module_& module) {
  module.def("learn_dtypes", &learn_dtypes);
  // Returns an Inspector's two methods. A call of a method would take longer than one of these.
  module.def("inspect_by", [](py::handle dispatcher) {
    const auto inspector = std::make_shared<const Inspector>(dispatcher);
    return py::make_tuple(
        py::cpp_function([=](const py::tuple& tensors) { return inspector->is_tracked(tensors); }),
        py::cpp_function([=](const py::tuple& given, const py::dict& named) {
          return inspector->signature(given, named);
        }));
  });
  module.def("inverse_scales", [](const Contiguous& totals, int limbs, const Result& scales) {
    for (std::size_t row = 0; row < scales.bytes / sizeof(Scale); ++row) {
      scales.as<Scale>()[row] = inverse_scale(totals.as<SquareTotals>()[row], limbs);
    }
  });
  module.def(
      "index_rows", [](const Contiguous& weights, const Contiguous& sizes, const Result& starts) {
        const bool has_one_row = !sizes.held;
        index_rows(weights.as<double>(), weights.size,
                   has_one_row ? &weights.size : sizes.as<int64_t>(), has_one_row ? 1 : sizes.size,
                   starts.as<int64_t>(), starts.bytes / sizeof(int64_t));
      });
  define(module, "distinct_sizes", [](const Tensor& rewards, const Layout& layout, int threads) {
    const Grouping grouping(layout.of(rewards.rows), threads);
    return grouping.is_valid ? grouping.distinct_sizes() : Integers();
  });
  // Writes the offsets, and an order unless each id has one run. Returns the number of groups, and
  // whether it wrote an order.
  define(module, "group_by_id",
         [](const Contiguous& ids, const Result& order, const Result& offsets, int threads) {
           auto run = [&](auto function) {
             return function(ids.as<int64_t>(), ids.size, order.as<int64_t>(),
                             offsets.as<int64_t>(), threads);
           };
           const int64_t runs = run(find_runs);
           return std::pair(runs < 0 ? run(sort_by_id) : runs, runs < 0);
         });
}

}  // namespace
}  // namespace tailrl

PYBIND11_MODULE(_C, module) {
  using namespace tailrl;
  find_openmp();
  py::dict instruction_sets;
  for (const auto& [name, kernels] : usable_kernels()) {
    py::module_ submodule = module.def_submodule(name.c_str());
    for (const auto bind : {bind_advantages, bind_measures, bind_rlcpr, bind_entropies, bind_scales,
                            bind_likelihood}) {
      bind(submodule, *kernels);
    }
    instruction_sets[name.c_str()] = submodule;
  }
  module.attr("outcomes_per_block") = kOutcomesPerBlock;
  module.attr("short_lengths") = kShortLengths;
  module.attr("instruction_sets") = instruction_sets;
  bind_helpers(module);
}
