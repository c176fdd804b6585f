// From logits to a token and its logprobs.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "program.h"

namespace baton {

using Scored = std::pair<int, float>;  // a token and its bias or logprob

struct Draw {
  uint64_t seed = 0, choice = 0, position = 0;
  double temperature = 1, top_p = 1, min_p = 0;
  int64_t top_k = 0;
  float presence_penalty = 0, frequency_penalty = 0, repetition_penalty = 1;
  std::span<const Scored> bias;
  std::vector<int32_t> prompt, output;
  std::optional<std::span<const int32_t>> mask;  // one bit a token
  std::optional<int> given;
  std::optional<int> logprobs;
  bool processed = false;  // logprobs are of the distribution that the token was drawn from
};

struct Drawn {
  int token = -1;  // stays -1 if the logits are not finite or no token is allowed
  float logprob = 0;
  std::vector<Scored> top;
};

// Serves one draw for each output row of the program's last run from `first_row` on, among the first `tokens` ids.
std::vector<Drawn> sample(Program&, const std::vector<Draw>&, int tokens, int first_row = 0);

}  // namespace baton
