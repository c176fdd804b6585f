// The Python face of the core. backends/cpu/_core.pyi describes it.
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "sampler.h"

using namespace baton;
using namespace nb::literals;

namespace {

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

Definition read_definition(const std::string& kind, const nb::dict& fields) {
  Definition definition{kind, {}};
  for (auto [name, value] : fields) {
    Definition::Field& field = definition.fields[nb::cast<std::string>(name)];
    if (nb::isinstance<Input>(value)) {
      field = nb::cast<Input>(value);
    } else if (nb::isinstance<Matrix>(value)) {
      field = nb::cast<Weights>(value);
    } else if (nb::isinstance<nb::list>(value)) {
      field = nb::cast<std::vector<Weights>>(value);
    } else if (nb::isinstance<nb::str>(value)) {
      field = nb::cast<std::string>(value);
    } else if (nb::ndarray_check(value)) {
      field = copy_of(nb::cast<Floats>(value));
    } else {
      field = nb::cast<double>(value);
    }
  }
  return definition;
}

// Reads draws, and keeps alive what they point into.
class DrawReader {
 public:
  Draw read(nb::handle object) {
    const nb::object sampling = object.attr("sampling");
    Draw draw;
    draw.seed = field<uint64_t>(sampling, "seed");
    draw.choice = field<uint64_t>(object, "choice");
    draw.position = field<uint64_t>(object, "position");
    draw.temperature = field<double>(sampling, "temperature");
    draw.top_p = field<double>(sampling, "top_p");
    draw.min_p = field<double>(sampling, "min_p");
    draw.top_k = std::clamp(field<double>(sampling, "top_k"), 0.0, 1e9);
    draw.presence_penalty = field<double>(sampling, "presence_penalty");
    draw.frequency_penalty = field<double>(sampling, "frequency_penalty");
    draw.repetition_penalty = field<double>(sampling, "repetition_penalty");
    draw.given = field<std::optional<int>>(object, "given");
    draw.logprobs = field<std::optional<int>>(object, "logprobs");
    draw.processed = field<bool>(object, "processed");
    if (draw.given) return draw;
    draw.bias = bias(field<nb::dict>(sampling, "logit_bias"));
    if (draw.repetition_penalty != 1) draw.prompt = field<std::vector<int32_t>>(object, "prompt");
    if (draw.repetition_penalty != 1 || draw.presence_penalty != 0 || draw.frequency_penalty != 0) {
      draw.output = field<std::vector<int32_t>>(object, "output");
    }
    if (const nb::object mask = object.attr("mask"); !mask.is_none()) {
      masks_.push_back(nb::cast<Array<const int32_t, 1>>(mask));
      draw.mask = std::span(masks_.back().data(), masks_.back().size());
    }
    return draw;
  }

 private:
  // A request's choices share one, which may be as large as the vocabulary.
  std::span<const Scored> bias(const nb::dict& given) {
    if (given.size() == 0) return {};
    const auto [entry, is_new] = biases_.try_emplace(given.ptr());
    if (is_new) {
      for (auto [token, value] : given) entry->second.emplace_back(nb::cast<int>(token), nb::cast<double>(value));
    }
    return entry->second;
  }

  std::vector<Array<const int32_t, 1>> masks_;
  std::map<PyObject*, std::vector<Scored>> biases_;
};

struct BoundProgram : Program {
  using Program::Program;

  Span read_span(nb::handle span) const {
    const auto name = field<std::string>(span, "adapter");
    require(name.empty() || adapters.contains(name), "there is no such adapter");
    return {field<std::vector<int32_t>>(span, "tokens"),
            field<int>(span, "start"),
            field<std::vector<int32_t>>(span, "pages"),
            field<int>(span, "outputs"),
            field<int>(span, "state"),
            field<int>(span, "second_text"),
            name.empty() ? nullptr : &adapters.at(name)};
  }

  void run_spans(nb::handle objects, nb::handle progress) {
    std::vector<Span> spans;
    for (nb::handle span : objects) spans.push_back(read_span(span));
    const Watch watch(*this, progress);
    nb::gil_scoped_release unlocked;
    run(spans);
  }

  nb::list serve(int first_row, nb::handle objects, int tokens, nb::handle progress) {
    DrawReader reader;
    std::vector<Draw> draws;
    for (nb::handle draw : objects) draws.push_back(reader.read(draw));
    std::vector<Drawn> drawn;
    {
      const Watch watch(*this, progress);
      nb::gil_scoped_release unlocked;
      drawn = sample(*this, draws, tokens, first_row);
    }
    nb::list results;
    for (const Drawn& one : drawn) results.append(nb::make_tuple(one.token, one.logprob, one.top));
    return results;
  }

  // Lends the program a Python function for the length of one call.
  struct Watch {
    Watch(Program& program, nb::handle progress) : program(program) {
      if (progress.is_none()) return;
      program.on_progress = [progress] {
        nb::gil_scoped_acquire locked;
        progress();
      };
    }
    ~Watch() { program.on_progress = nullptr; }

    Program& program;
  };

  std::map<std::string, Adapter> adapters;
};

void bind_cache(nb::module_& m) {
  using Pages = std::vector<int32_t>;
  constexpr const char* kRowShape = "rows must be [tokens, bytes a token]";
  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, const std::vector<std::tuple<int, int, int, size_t>>& given, int pages, int states) {
             std::vector<LayerCache> layers;
             for (const auto& [heads, size, ring, floats] : given) layers.push_back({heads, size, ring, floats});
             new (self) Cache(std::move(layers), pages, states);
           })
      .def_prop_ro("state_bytes", &Cache::state_bytes)
      .def(
          "read",
          [](const Cache& cache, const Pages& pages, int begin, const Array<Half, 2>& rows) {
            require_shape(rows, rows.shape(0), cache.row_halves(), kRowShape);
            cache.read(pages, begin, rows.shape(0), rows.data());
          },
          Unlocked())
      .def(
          "write",
          [](Cache& cache, const Pages& pages, int begin, const Array<const Half, 2>& rows) {
            require_shape(rows, rows.shape(0), cache.row_halves(), kRowShape);
            cache.write(pages, begin, rows.shape(0), rows.data());
          },
          Unlocked())
      .def("copy_page", &Cache::copy_page)
      .def("copy_state", &Cache::copy_state, Unlocked())
      .def(
          "state",
          [](const Cache& cache, int index) {
            const std::span<char> bytes = cache.state(index);
            return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(bytes.data(), {bytes.size()});
          },
          nb::rv_policy::reference_internal);
}

void bind_program(nb::module_& m) {
  using LowRanks = std::vector<std::vector<std::tuple<int, Weights, Weights>>>;
  nb::class_<Input>(m, "Input").def("__init__", [](Input* self, int index) { new (self) Input{index, 0}; });
  nb::class_<BoundProgram>(m, "Program")
      .def(
          "__init__",
          [](BoundProgram* self, std::shared_ptr<Machine> machine, std::shared_ptr<Cache> cache,
             const std::vector<std::pair<std::string, nb::dict>>& operations, Weights head, float soft_cap) {
            std::vector<Definition> definitions;
            for (const auto& [kind, fields] : operations) definitions.push_back(read_definition(kind, fields));
            new (self) BoundProgram(std::move(machine), std::move(cache), definitions, std::move(head), soft_cap);
          },
          "machine"_a, "cache"_a, "operations"_a, "head"_a.none(), "soft_cap"_a)
      .def("add_adapter",
           [](BoundProgram& self, const std::string& name, const LowRanks& given) {
             Adapter adapter(given.size());
             for (size_t index = 0; index < given.size(); index++) {
               for (const auto& [first_row, down, up] : given[index]) adapter[index].push_back({first_row, down, up});
             }
             self.check(adapter);
             self.adapters[name] = std::move(adapter);
           })
      .def("remove_adapter", [](BoundProgram& self, const std::string& name) { self.adapters.erase(name); })
      .def("run", &BoundProgram::run_spans, "spans"_a, "progress"_a.none())
      .def("serve", &BoundProgram::serve, "first_row"_a, "draws"_a, "tokens"_a, "progress"_a.none())
      .def(
          "outputs",
          [](BoundProgram& self, int first_row, const Array<float, 2>& out) {
            require_shape(out, out.shape(0), self.output_width(), "out must be [rows, width of an output]");
            self.outputs(first_row, out.shape(0), out.data());
          },
          "first_row"_a, "out"_a.noconvert(), Unlocked());
}

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // an engine on a daemon thread still holds its objects at exit
  m.attr("KERNEL_VERSION") = kKernelVersion;
  m.attr("GROUP") = kGroup;
  m.def("instruction_sets", &instruction_sets);
  nb::class_<Machine>(m, "Machine").def(nb::init<const std::string&, int>());
  bind_weights(m);
  bind_cache(m);
  bind_program(m);
}
