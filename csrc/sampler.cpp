#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "exact_math.h"

namespace baton {
namespace {

constexpr int kLogitRows = 48;  // bounds the memory that logits take
constexpr float kForbidden = -INFINITY;

// Probabilities become integers, whose sums do not depend on their order.
constexpr float kWeightUnit = 0x1p36f;

struct Candidate {
  uint64_t weight;
  int token;
};

bool likelier(const Candidate& a, const Candidate& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
}

// SplitMix64's output function.
uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

uint64_t random_below(uint64_t limit, const Draw& draw) {
  const uint64_t bits = scramble(scramble(scramble(draw.seed) ^ draw.choice) ^ draw.position);
  return static_cast<unsigned __int128>(bits) * limit >> 64;
}

// The `count` highest allowed logits, highest first. Of equal ones, the lower id wins.
std::vector<Scored> highest(const Kernels& kernels, const float* logits, int size, size_t count) {
  const auto higher = [](const Scored& a, const Scored& b) {
    return a.second != b.second ? a.second > b.second : a.first < b.first;
  };
  std::vector<Scored> heap;
  float floor = kForbidden;
  for (int token = 0; count > 0 && (token = kernels.next_above(logits, token, size, floor)) < size; token++) {
    if (heap.size() == count) {
      std::pop_heap(heap.begin(), heap.end(), higher);
      heap.pop_back();
    }
    heap.emplace_back(token, logits[token]);
    std::push_heap(heap.begin(), heap.end(), higher);
    if (heap.size() == count) floor = heap.front().second;
  }
  std::sort_heap(heap.begin(), heap.end(), higher);
  return heap;
}

bool adjusts(const Draw& draw) {
  return draw.mask || !draw.bias.empty() || !draw.prompt.empty() || !draw.output.empty();
}

// Extreme penalties saturate, so that only the mask can forbid a token.
float finite(float logit) { return std::clamp(logit, -FLT_MAX / 4, FLT_MAX / 4); }

void adjust(const Draw& draw, const float* raw, int size, float* logits) {
  std::copy_n(raw, size, logits);
  const float penalty = std::clamp(draw.repetition_penalty, FLT_MIN, FLT_MAX);
  for (const auto* seen : {&draw.prompt, &draw.output}) {
    for (int token : *seen) {
      if (token < size) logits[token] = finite(raw[token] > 0 ? raw[token] / penalty : raw[token] * penalty);
    }
  }
  thread_local std::vector<int> counts;  // all zero between calls
  counts.resize(std::max<size_t>(counts.size(), size));
  for (int token : draw.output) {
    if (token < size) counts[token]++;
  }
  for (int token : draw.output) {
    if (token >= size || !counts[token]) continue;
    logits[token] = finite(logits[token] - draw.frequency_penalty * counts[token] - draw.presence_penalty);
    counts[token] = 0;
  }
  for (const auto& [token, bias] : draw.bias) {
    if (token < size) logits[token] = finite(logits[token] + bias);
  }
  for (int first = 0; draw.mask && first < size; first += 32) {
    const uint32_t word = size_t(first / 32) < draw.mask->size() ? (*draw.mask)[first / 32] : 0;
    const int count = std::min(32, size - first);
    if (word == 0) {
      std::fill_n(logits + first, count, kForbidden);
      continue;
    }
    for (uint32_t off = ~word; off && std::countr_zero(off) < count; off &= off - 1) {
      logits[first + std::countr_zero(off)] = kForbidden;
    }
  }
}

// The least likely of the fewest candidates that reach `wanted` weight, found by halving.
Candidate nucleus_edge(std::vector<Candidate> candidates, uint64_t wanted) {
  auto begin = candidates.begin(), end = candidates.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, likelier);
    uint64_t front = 0;
    for (auto it = begin; it != middle; ++it) front += it->weight;
    if (front >= wanted) {
      end = middle;
    } else {
      wanted -= front;
      begin = middle;
    }
  }
  return *begin;
}

// The tokens that top_k leaves, weighted at the draw's temperature. The likeliest weighs kWeightUnit.
void weigh(const Kernels& kernels, const Draw& draw, const float* logits, int size, float peak, float* scratch,
           std::vector<Candidate>& candidates) {
  const float inverse = std::max<float>(1 / draw.temperature, FLT_MIN);
  const auto add = [&](int token, float power) {
    if (const int64_t weight = power * kWeightUnit) candidates.push_back({uint64_t(weight), token});
  };
  if (draw.top_k > 0 && draw.top_k < size) {
    const std::vector<Scored> top = highest(kernels, logits, size, draw.top_k);
    for (size_t i = 0; i < top.size(); i++) scratch[i] = top[i].second;
    kernels.exponentiate(scratch, top.size(), peak, inverse, scratch);
    for (size_t i = 0; i < top.size(); i++) add(top[i].first, scratch[i]);
  } else {
    kernels.exponentiate(logits, size, peak, inverse, scratch);
    for (int token = 0; token < size; token++) add(token, scratch[token]);
  }
}

uint64_t total_weight(const std::vector<Candidate>& candidates) {
  uint64_t total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// Leaves in `candidates` the tokens that it chose among, unless the choice is certain.
int choose(const Kernels& kernels, const Draw& draw, const float* logits, int size, float* scratch,
           std::vector<Candidate>& candidates) {
  const float peak = kernels.maximum(logits, size);
  if (peak == kForbidden) return -1;
  if (draw.temperature < 1e-6) return kernels.next_above(logits, 0, size, std::nextafter(peak, kForbidden));
  weigh(kernels, draw, logits, size, peak, scratch, candidates);
  if (draw.top_p < 1) {
    const uint64_t total = total_weight(candidates), wanted = std::ceil(draw.top_p * total);
    const uint64_t negligible = (total - wanted) / candidates.size();  // all below it cannot fill the rest
    std::erase_if(candidates, [&](const Candidate& c) { return c.weight < negligible; });
    const Candidate edge = nucleus_edge(candidates, wanted);
    std::erase_if(candidates, [&](const Candidate& c) { return likelier(edge, c); });
  }
  if (draw.min_p > 0) {
    std::erase_if(candidates, [&](const Candidate& c) { return c.weight < draw.min_p * kWeightUnit; });
  }
  uint64_t left = random_below(total_weight(candidates), draw);
  for (const Candidate& candidate : candidates) {
    if (left < candidate.weight) return candidate.token;
    left -= candidate.weight;
  }
  return -1;
}

void score_among(std::vector<Candidate>& candidates, size_t count, Drawn& drawn) {
  if (candidates.empty()) candidates.push_back({1, drawn.token});
  const double total = total_weight(candidates);
  const auto logprob = [&](const Candidate& c) { return float(natural_log(c.weight / total)); };
  drawn.logprob = logprob(*std::ranges::find(candidates, drawn.token, &Candidate::token));
  const auto end = candidates.begin() + std::min(count, candidates.size());
  std::partial_sort(candidates.begin(), end, candidates.end(), likelier);
  for (auto it = candidates.begin(); it != end; ++it) drawn.top.emplace_back(it->token, logprob(*it));
}

Drawn serve(const Kernels& kernels, const Draw& draw, const float* raw, int vocabulary, int tokens) {
  Drawn drawn;
  if (!kernels.all_finite(raw, vocabulary)) return drawn;
  thread_local Scratch<float> adjusted, powers;
  thread_local std::vector<Candidate> candidates;
  candidates.clear();
  float* scratch = powers.reserve(vocabulary);
  if (draw.given) {
    drawn.token = *draw.given;
  } else {
    if (adjusts(draw)) adjust(draw, raw, tokens, adjusted.reserve(tokens));
    drawn.token = choose(kernels, draw, adjusts(draw) ? adjusted.data() : raw, tokens, scratch, candidates);
  }
  if (drawn.token < 0 || !draw.logprobs) return drawn;
  if (draw.processed) {
    score_among(candidates, *draw.logprobs, drawn);
    return drawn;
  }
  // Over the whole output layer, padding too, as a trainer would compute it.
  const float peak = kernels.maximum(raw, vocabulary);
  const float log_total = natural_log(kernels.exponentiate(raw, vocabulary, peak, 1, scratch));
  drawn.logprob = raw[drawn.token] - peak - log_total;
  drawn.top = highest(kernels, raw, tokens, *draw.logprobs);
  for (Scored& entry : drawn.top) entry.second = entry.second - peak - log_total;
  return drawn;
}

void check(const Draw& draw, int vocabulary) {
  const auto known = [&](int token) { return token >= 0 && token < vocabulary; };
  require(std::ranges::all_of(draw.prompt, known) && std::ranges::all_of(draw.output, known) &&
              known(draw.given.value_or(0)),
          "a token id is outside the vocabulary");
  for (const auto& [token, bias] : draw.bias) require(known(token) && !std::isnan(bias), "logit_bias is invalid");
  require(draw.temperature >= 0, "temperature must not be negative");
  require(draw.top_p >= 0 && draw.top_p <= 1 && draw.min_p >= 0 && draw.min_p <= 1,
          "top_p and min_p must be in [0, 1]");
  require(std::isfinite(draw.presence_penalty + draw.frequency_penalty) && draw.repetition_penalty >= 0,
          "a penalty is out of range");
  require(draw.logprobs.value_or(0) >= 0, "logprobs must not be negative");
}

}  // namespace

std::vector<Drawn> sample(Program& program, const std::vector<Draw>& draws, int tokens, int first_row) {
  const int vocabulary = program.output_width(), rows = draws.size();
  require(tokens > 0 && tokens <= vocabulary, "the tokenizer's size must be within the output layer's");
  for (const Draw& draw : draws) check(draw, vocabulary);
  Machine& machine = program.machine();
  std::vector<Drawn> drawn(rows);
  thread_local Scratch<float> scratch;
  for (int first = 0; first < rows; first += kLogitRows) {
    const int count = std::min(kLogitRows, rows - first);
    float* logits = scratch.reserve(size_t(count) * vocabulary);
    program.outputs(first_row + first, count, logits);
    machine.pool.run(count, [&](int row) {
      const float* raw = logits + size_t(row) * vocabulary;
      drawn[first + row] = serve(machine.kernels, draws[first + row], raw, vocabulary, tokens);
    });
  }
  return drawn;
}

}  // namespace baton
