#include "attention_layer.h"

#include <algorithm>
#include <numbers>

#include "memory.h"

namespace baton {
namespace {

// Query rows in one task. They reuse each tile of keys and values while it is in the core's cache.
constexpr int kTaskRows = 96;

struct Piece {
  const Span* span;
  int row, out_row, tokens;
};

std::vector<Piece> cut(const Batch& batch, bool outputs_only, int piece_tokens) {
  std::vector<Piece> pieces;
  int end = 0, out_row = 0;
  for (const Span& span : batch.spans) {
    end += span.tokens.size();
    for (int row = end - (outputs_only ? span.outputs : span.tokens.size()); row < end; row += piece_tokens) {
      pieces.push_back({&span, row, out_row, std::min(piece_tokens, end - row)});
      out_row += pieces.back().tokens;
    }
  }
  return pieces;
}

}  // namespace

void AttentionLayer::run(Machine& machine, KVCache& cache, const Batch& batch, const float* qkv, const float* turns,
                         bool outputs_only, float* out) const {
  const Kernels& kernels = machine.kernels;
  const int size = cache.size, sharing = heads / cache.heads;
  const size_t stride = size_t(heads + 2 * cache.heads) * size;
  const auto head_at = [&](int row, int head) { return qkv + row * stride + head * size; };
  const auto position_head = [&](int row, int head, const std::vector<float>& norm, float* result) {
    std::copy_n(head_at(row, head), size, result);
    if (!norm.empty()) kernels.normalize(result, norm.data(), nullptr, norm_epsilon, size, result);
    if (turns) kernels.rotate(turns + size_t(row) * size, size, result);
  };

  machine.pool.run(batch.rows.size(), 8, [&](int row) {
    float key[1024];
    Half halves[2 * 1024];
    for (int head = 0; head < cache.heads; head++) {
      position_head(row, heads + head, key_norm, key);
      kernels.to_halves(key, size, halves);
      kernels.to_halves(head_at(row, heads + cache.heads + head), size, halves + size);
      cache.put(batch.rows[row].slot, layer, head, halves);
    }
  });

  const std::vector<Piece> pieces = cut(batch, outputs_only, std::max(1, kTaskRows / sharing));
  machine.pool.run(pieces.size() * cache.heads, [&](int task) {
    const Piece& piece = pieces[task % pieces.size()];
    const int head = task / pieces.size(), rows = piece.tokens * sharing;
    thread_local Scratch<float> query_scratch, scratch;
    float* queries = query_scratch.reserve(rows * size);
    for (int r = 0; r < rows; r++) {
      position_head(piece.row + r / sharing, head * sharing + r % sharing, query_norm, queries + r * size);
    }
    const float factor = scale * std::numbers::log2e_v<float>;
    for (int at = 0; at < rows * size; at++) queries[at] *= factor;
    kernels.attend({
        .tokens = piece.tokens,
        .heads = sharing,
        .size = size,
        .position = batch.rows[piece.row].position,
        .window = window,
        .queries = queries,
        .pages = piece.span->pages.data(),
        .head = cache.share(0, layer, head),
        .page_halves = cache.page_halves(),
        .scratch = scratch.reserve(attention_scratch(rows, size)),
        .out = out + (size_t(piece.out_row) * heads + head * sharing) * size,
        .out_stride = size_t(heads) * size,
    });
  });
}

}  // namespace baton
