// The Python face of the core. backends/cpu/_core.pyi describes it.
#include "bindings.h"
#include "sampler.h"

using namespace baton;
using namespace nb::literals;

namespace {

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

std::vector<Span> read_spans(nb::handle objects) {
  std::vector<Span> spans;
  for (nb::handle span : objects) {
    spans.push_back({field<std::vector<int32_t>>(span, "tokens"), field<int>(span, "start"),
                     field<std::vector<int32_t>>(span, "pages"), field<int>(span, "outputs")});
  }
  return spans;
}

// `masks` keeps alive the arrays that draws point into.
Draw read_draw(nb::handle object, std::vector<Array<const int32_t, 1>>& masks) {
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
  for (auto [token, bias] : field<nb::dict>(sampling, "logit_bias")) {
    draw.bias.emplace_back(nb::cast<int>(token), nb::cast<double>(bias));
  }
  if (draw.repetition_penalty != 1) draw.prompt = field<std::vector<int32_t>>(object, "prompt");
  if (draw.repetition_penalty != 1 || draw.presence_penalty != 0 || draw.frequency_penalty != 0) {
    draw.output = field<std::vector<int32_t>>(object, "output");
  }
  if (const nb::object mask = object.attr("mask"); !mask.is_none()) {
    masks.push_back(nb::cast<Array<const int32_t, 1>>(mask));
    draw.mask = std::span(masks.back().data(), masks.back().size());
  }
  draw.given = field<std::optional<int>>(object, "given");
  draw.logprobs = field<std::optional<int>>(object, "logprobs");
  return draw;
}

nb::list step(Program& program, nb::handle span_objects, nb::handle draw_objects, int tokens) {
  const std::vector<Span> spans = read_spans(span_objects);
  std::vector<Array<const int32_t, 1>> masks;
  std::vector<Draw> draws;
  for (nb::handle draw : draw_objects) draws.push_back(read_draw(draw, masks));
  std::vector<Drawn> drawn;
  {
    nb::gil_scoped_release unlocked;
    require(size_t(program.run(spans)) == draws.size(), "there must be one draw for each output row");
    drawn = sample(program, draws, tokens);
  }
  nb::list results;
  for (const Drawn& one : drawn) results.append(nb::make_tuple(one.token, one.logprob, one.top));
  return results;
}

void logits(Program& program, nb::handle span_objects, Array<float, 2> out) {
  const std::vector<Span> spans = read_spans(span_objects);
  nb::gil_scoped_release unlocked;
  const int rows = program.run(spans);
  require_shape(out, rows, program.vocabulary(), "out must be [output rows, vocabulary]");
  program.logits(0, rows, out.data());
}

void bind_cache(nb::module_& m) {
  constexpr const char* kRowShape = "rows must be [slots, halves a token]";
  nb::class_<KVCache>(m, "KVCache")
      .def(nb::init<int, int, int, int>())
      .def(
          "read",
          [](const KVCache& cache, const Array<const int32_t, 1>& slots, const Array<Half, 2>& rows) {
            require_shape(rows, slots.size(), cache.row_halves(), kRowShape);
            cache.read({slots.data(), slots.size()}, rows.data());
          },
          Unlocked())
      .def(
          "write",
          [](KVCache& cache, const Array<const int32_t, 1>& slots, const Array<const Half, 2>& rows) {
            require_shape(rows, slots.size(), cache.row_halves(), kRowShape);
            cache.write({slots.data(), slots.size()}, rows.data());
          },
          Unlocked());
}

void bind_program(nb::module_& m) {
  using Value = Program::Value;
  nb::enum_<Activation>(m, "Activation").value("silu", Activation::kSilu).value("gelu_tanh", Activation::kGeluTanh);
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Machine>, std::shared_ptr<KVCache>>())
      .def("embed", &Program::embed, "tokens"_a, "positions"_a.none())
      .def(
          "normalize",
          [](Program& self, Value x, Floats weight, Floats bias, float epsilon) {
            return self.normalize(x, copy_of(weight), copy_of(bias), epsilon);
          },
          "x"_a, "weight"_a, "bias"_a.none(), "epsilon"_a)
      .def("linear", &Program::linear, "x"_a, "matrix"_a, "residual"_a.none())
      .def("activate", &Program::activate)
      .def("turns",
           [](Program& self, Floats frequencies, float gain) { return self.turns(copy_of(frequencies), gain); })
      .def(
          "attend",
          [](Program& self, Value qkv, std::optional<Value> turns, int layer, int heads, float scale,
             std::optional<int> window, Floats query_norm, Floats key_norm, float epsilon) {
            return self.attend(
                qkv, turns,
                {layer, heads, scale, window.value_or(INT_MAX), copy_of(query_norm), copy_of(key_norm), epsilon});
          },
          "qkv"_a, "turns"_a.none(), "layer"_a, "heads"_a, "scale"_a, "window"_a.none(), "query_norm"_a.none(),
          "key_norm"_a.none(), "epsilon"_a)
      .def("finish", &Program::finish)
      .def("step", &step)
      .def("logits", &logits, "spans"_a, "out"_a.noconvert());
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
