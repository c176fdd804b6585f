// One layer's attention for a whole step: store keys and values, then share the work among threads.
//
// A row's sum is always made segment by segment, at fixed positions, and merged in order. So it has the same bits
// whether one thread does it all, as for a prompt, or each segment is a task, as for a reply.
#include <algorithm>
#include <climits>
#include <limits>
#include <numbers>

#include "memory.h"
#include "operation.h"

namespace baton {
namespace {

constexpr int kSegment = 256;  // positions
// Query rows in one task. They reuse each tile of keys and values while it is in the core's cache.
constexpr int kTaskRows = 96;
constexpr int kShortRun = 32;  // tokens: a reply's next one, and a draft

// Consecutive rows of one span, and the segments that any of them sees.
struct Piece {
  const Span* span;
  int row, tokens, position;
  int first_segment, segments;
  size_t partial = 0;  // where its partial sums begin, if it is split
};

// A piece with all its segments, or one segment for the pieces that share its pages.
struct Task {
  std::vector<const Piece*> pieces;
  int segment = -1;
};

class Attend : public Operation {
 public:
  Attend(const Definition& given, const Cache& cache)
      : x_(given.get<Input>("x")),
        rope_(given.find<Input>("rope")),
        layer_(given.find<int>("layer")),
        heads_(given.get<int>("heads")),
        kv_heads_(given.get<int>("kv_heads")),
        size_(given.get<int>("head_size")),
        window_(given.find<int>("window").value_or(INT_MAX)),
        factor_(given.get<float>("scale") * std::numbers::log2e_v<float>),
        soft_cap_(given.find<float>("soft_cap").value_or(0) * std::numbers::log2e_v<float>),
        epsilon_(given.find<float>("norm_epsilon").value_or(0)),
        query_norm_(given.find<Vector>("query_norm").value_or(Vector())),
        key_norm_(given.find<Vector>("key_norm").value_or(Vector())),
        value_norm_(given.find<Vector>("value_norm").value_or(Vector())),
        sinks_(given.find<Vector>("sinks").value_or(Vector())),
        stores_(!given.find<Input>("shares")),
        value_is_key_(given.find<bool>("value_is_key").value_or(false)) {
    require(size_ > 0 && size_ <= kLargestHead && size_ % 2 == 0, "the head size must be even and at most 1024");
    require(kv_heads_ > 0 && heads_ > 0 && heads_ % kv_heads_ == 0, "query heads must be a multiple of KV heads");
    require(x_.width == (size_t(heads_) + stores_ * (2 - value_is_key_) * size_t(kv_heads_)) * size_,
            "the input does not match the heads");
    require(!rope_ || rope_->width <= size_t(size_), "RoPE has more frequencies than a head has pairs");
    require(window_ > 0 && (layer_ || (stores_ && window_ == INT_MAX)), "the window must be positive, and causal");
    require(sinks_.empty() || sinks_.size() == size_t(heads_), "each head needs a sink");
    for (const Vector* norm : {&query_norm_, &key_norm_, &value_norm_}) {
      require(norm->empty() || norm->size() == size_t(size_), "a head's norm must be as wide as the head");
    }
    if (layer_) {
      const LayerCache& kept = cache.layer(*layer_);
      require(kept.heads == kv_heads_ && kept.size == size_, "the layer's cache does not match the heads");
      if (kept.ring_pages) longest_span_ = kept.ring_pages * kPageTokens - window_;
    }
    sharing_ = heads_ / kv_heads_;
    row_floats_ = attention_row_floats(size_);
    width = size_t(heads_) * size_;
    needs = !layer_ ? Needs::kAllRows : stores_ ? Needs::kAllStored : Needs::kOwnRow;
  }

  void check(const Span& span) const override {
    require(int(span.tokens.size()) <= longest_span_, "a span is too long for a window's ring");
    require(layer_ || span.start == 0, "an encoder's span is a whole text");
  }

  void store(const Pass& pass) const override {
    if (!layer_ || !stores_) return;
    pass.machine.pool.run(pass.batch.rows.size(), 8, [&](int row) {
      const Row& at = pass.batch.rows[row];
      for (int head = 0; head < kv_heads_; head++) put(pass, row, head, pass.cache.pages_of(*layer_, head, *at.span));
    });
  }

  void run(const Pass& pass, float* out) const override {
    ThreadPool& pool = pass.machine.pool;
    if (!layer_) {
      return pool.run(pass.batch.runs.size() * kv_heads_,
                      [&](int task) { attend_text(pass, pass.batch.runs[task / kv_heads_], task % kv_heads_, out); });
    }
    std::vector<Piece> pieces = cut(pass.batch, pool.size());
    std::vector<const Piece*> split;
    size_t partial_rows = 0;
    for (Piece& piece : pieces) {
      if (piece.segments == 1 || piece.span->tokens.size() > kShortRun) continue;
      piece.partial = partial_rows;
      partial_rows += size_t(piece.segments) * piece.tokens * heads_;
      split.push_back(&piece);
    }
    const std::vector<Task> tasks = plan(pieces, split);
    thread_local Scratch<float> scratch;
    float* partials = scratch.reserve(partial_rows * row_floats_);
    pool.run(tasks.size() * kv_heads_, [&](int index) {
      const Task& task = tasks[index % tasks.size()];
      const int head = index / tasks.size();
      const KVPages pages = pass.cache.pages_of(*layer_, head, *task.pieces[0]->span);
      const size_t next = std::min<size_t>(index + 1, tasks.size() * kv_heads_ - 1);
      const PageRange later = pages_read(pass, tasks[next % tasks.size()], next / tasks.size());
      task.segment < 0 ? attend_whole(pass, *task.pieces[0], head, pages, later, out)
                       : attend_segment(pass, task, head, pages, later, partials);
    });
    pool.run(split.size() * kv_heads_, 4, [&](int index) {
      const Piece& piece = *split[index / kv_heads_];
      const int head = index % kv_heads_;
      float* sums = partial_of(partials, piece, head, piece.first_segment);
      for (int segment = piece.first_segment + 1; segment < piece.first_segment + piece.segments; segment++) {
        merge(pass, piece, segment, partial_of(partials, piece, head, segment), sums);
      }
      finish(pass, piece, head, sums, out);
    });
  }

 private:
  int first_seen(int position) const { return std::max(0, position + 1 - window_); }

  static PageRange pages_from(int segment, const Piece& piece, const KVPages& pages) {
    return {pages, segment * kSegment / kPageTokens, (piece.position + piece.tokens - 1) / kPageTokens};
  }

  PageRange pages_read(const Pass& pass, const Task& task, int head) const {
    const Piece& piece = *task.pieces[0];
    return pages_from(std::max(task.segment, piece.first_segment), piece,
                      pass.cache.pages_of(*layer_, head, *piece.span));
  }

  float* partial_of(float* partials, const Piece& piece, int head, int segment) const {
    const size_t block = size_t(head) * piece.segments + segment - piece.first_segment;
    return partials + (piece.partial + block * piece.tokens * sharing_) * row_floats_;
  }

  // A head of the input, normalized if there is a norm, and turned by its position if `turned`.
  void prepare(const Pass& pass, int row, int head, const Vector& norm, bool turned, float* out) const {
    std::copy_n(pass.row(x_, row) + head * size_, size_, out);
    if (!norm.empty()) pass.machine.kernels.normalize(out, norm.data(), nullptr, epsilon_, size_, out);
    if (turned && rope_) pass.machine.kernels.rotate(pass.row(*rope_, row), rope_->width, out);
  }

  void put(const Pass& pass, int row, int head, const KVPages& pages) const {
    float floats[2 * kLargestHead], *key = floats, *value = floats + size_;
    prepare(pass, row, heads_ + head, key_norm_, true, key);
    prepare(pass, row, heads_ + head + (value_is_key_ ? 0 : kv_heads_), value_norm_, false, value);
    if (!pass.machine.kernels.all_finite(value, size_)) {
      // Earlier rows of a task weigh this value by 0, which a NaN would survive. Scores are masked by selection.
      std::fill_n(value, size_, 0.0f);
      key[0] = std::numeric_limits<float>::quiet_NaN();
    }
    Half halves[2 * kLargestHead];
    pass.machine.kernels.to_halves(floats, 2 * size_, halves);
    const int position = pass.batch.rows[row].position;
    put_key_and_value(page_at(pages, position / kPageTokens), position % kPageTokens, size_, halves);
  }

  // A prompt's pieces are smaller when there would be too few for the threads.
  std::vector<Piece> cut(const Batch& batch, int threads) const {
    const int even_share = batch.rows.size() * kv_heads_ / (2 * threads);
    const int most = std::max(1, std::min(kTaskRows / sharing_, std::max(even_share, 12 / sharing_)));
    std::vector<Piece> pieces;
    for (const Run& run : batch.runs) {
      for (int row = run.first; row < run.first + run.count; row += most) {
        const int tokens = std::min(most, run.first + run.count - row), position = batch.rows[row].position;
        const int first = first_seen(position) / kSegment;
        pieces.push_back({run.span, row, tokens, position, first, (position + tokens - 1) / kSegment + 1 - first});
      }
    }
    return pieces;
  }

  // Replies that have a prefix in common read each of its segments once.
  std::vector<Task> plan(const std::vector<Piece>& pieces, const std::vector<const Piece*>& split) const {
    constexpr int kPages = kSegment / kPageTokens;
    const bool may_share = window_ == INT_MAX && split.size() > 1;
    std::vector<Task> tasks;
    std::map<std::pair<int, int>, std::pair<size_t, int>> open;  // by segment and last page: a task and its rows
    auto next_split = split.begin();
    for (const Piece& piece : pieces) {
      if (next_split == split.end() || *next_split != &piece) {
        tasks.push_back({{&piece}});
        continue;
      }
      ++next_split;
      for (int segment = piece.first_segment; segment < piece.first_segment + piece.segments; segment++) {
        const int rows = piece.tokens * sharing_;
        if (may_share && (segment + 1) * kSegment <= piece.position + 1) {
          const int32_t* pages = &piece.span->pages[segment * kPages];
          auto& [index, taken] = open[{segment, pages[kPages - 1]}];
          if (taken && taken + rows <= kTaskRows &&
              std::equal(pages, pages + kPages, &tasks[index].pieces[0]->span->pages[segment * kPages])) {
            tasks[index].pieces.push_back(&piece);
            taken += rows;
            continue;
          }
          index = tasks.size();
          taken = rows;
        }
        tasks.push_back({{&piece}, segment});
      }
    }
    return tasks;
  }

  void prepare_queries(const Pass& pass, const Piece& piece, int head, float* queries) const {
    const int rows = piece.tokens * sharing_;
    for (int r = 0; r < rows; r++) {
      float* query = queries + r * kQueryStride;
      prepare(pass, piece.row + r / sharing_, head * sharing_ + r % sharing_, query_norm_, true, query);
      std::transform(query, query + size_, query, [factor = factor_](float x) { return x * factor; });
    }
  }

  AttentionTask segment_task(const Piece& piece, int segment, const float* queries, const KVPages& pages,
                             const PageRange& later, float* sums) const {
    return {.tokens = piece.tokens,
            .heads = sharing_,
            .size = size_,
            .position = piece.position,
            .window = window_,
            .begin = segment * kSegment,
            .end = (segment + 1) * kSegment,
            .soft_cap = soft_cap_,
            .queries = queries,
            .pages = pages,
            .later = later,
            .sums = sums};
  }

  void attend_whole(const Pass& pass, const Piece& piece, int head, const KVPages& pages, const PageRange& later,
                    float* out) const {
    const size_t rows = piece.tokens * sharing_;
    thread_local Scratch<float> scratch;
    float* sums = scratch.reserve(rows * (2 * row_floats_ + kQueryStride));
    float *next = sums + rows * row_floats_, *queries = next + rows * row_floats_;
    prepare_queries(pass, piece, head, queries);
    for (int segment = piece.first_segment, end = segment + piece.segments; segment < end; segment++) {
      const bool first = segment == piece.first_segment;
      const PageRange after = segment + 1 < end ? pages_from(segment + 1, piece, pages) : later;
      pass.machine.kernels.attend(segment_task(piece, segment, queries, pages, after, first ? sums : next));
      if (!first) merge(pass, piece, segment, next, sums);
    }
    finish(pass, piece, head, sums, out);
  }

  void attend_segment(const Pass& pass, const Task& task, int head, const KVPages& pages, const PageRange& later,
                      float* partials) const {
    Piece all = *task.pieces[0];
    all.tokens = 0;
    for (const Piece* piece : task.pieces) all.tokens += piece->tokens;
    const size_t rows = all.tokens * sharing_;
    thread_local Scratch<float> scratch;
    float *sums = scratch.reserve(rows * (row_floats_ + kQueryStride)), *queries = sums + rows * row_floats_;
    float* next = queries;
    for (const Piece* piece : task.pieces) {
      prepare_queries(pass, *piece, head, next);
      next += piece->tokens * sharing_ * kQueryStride;
    }
    // Pieces share only a segment that each sees whole, so the first one's position serves for all.
    pass.machine.kernels.attend(segment_task(all, task.segment, queries, pages, later, sums));
    for (const Piece* piece : task.pieces) {
      const size_t floats = piece->tokens * sharing_ * row_floats_;
      std::copy_n(sums, floats, partial_of(partials, *piece, head, task.segment));
      sums += floats;
    }
  }

  // An encoder keeps nothing: one head's keys and values of one text last as long as this task.
  void attend_text(const Pass& pass, const Run& run, int head, float* out) const {
    const int count = (run.count + kPageTokens - 1) / kPageTokens, most = std::max(1, kTaskRows / sharing_);
    thread_local Scratch<Half> halves;
    thread_local Scratch<float> scratch;
    const KVPages pages{halves.reserve(count * head_halves(size_)), head_halves(size_), nullptr, count};
    float* sums = scratch.reserve(most * sharing_ * (row_floats_ + kQueryStride));
    float* queries = sums + most * sharing_ * row_floats_;
    for (int row = run.first; row < run.first + run.count; row++) put(pass, row, head, pages);
    for (int at = 0; at < run.count; at += most) {
      const Piece piece{run.span, run.first + at, std::min(most, run.count - at), run.count, 0, 1};  // past every key
      prepare_queries(pass, piece, head, queries);
      AttentionTask task = segment_task(piece, 0, queries, pages, {pages, 0, count - 1}, sums);
      task.end = run.count;
      pass.machine.kernels.attend(task);
      finish(pass, piece, head, sums, out);
    }
  }

  // Adds a segment to the rows that see it. For a row whose window begins there, it is the first.
  void merge(const Pass& pass, const Piece& piece, int segment, const float* next, float* sums) const {
    for (int r = 0; r < piece.tokens * sharing_; r++, next += row_floats_, sums += row_floats_) {
      const int position = piece.position + r / sharing_, first = first_seen(position) / kSegment;
      if (segment == first) std::copy_n(next, row_floats_, sums);
      if (segment > first && segment <= position / kSegment) pass.machine.kernels.merge_attention(next, size_, sums);
    }
  }

  void finish(const Pass& pass, const Piece& piece, int head, const float* sums, float* out) const {
    for (int r = 0; r < piece.tokens * sharing_; r++) {
      const int query_head = head * sharing_ + r % sharing_;
      const float sink = sinks_.empty() ? 0 : sinks_[query_head] * std::numbers::log2e_v<float>;
      pass.machine.kernels.finish_attention(sums + r * row_floats_, size_, sinks_.empty() ? nullptr : &sink,
                                            out + (piece.row + r / sharing_) * width + query_head * size_);
    }
  }

  Input x_;
  std::optional<Input> rope_;
  std::optional<int> layer_;  // an encoder has none
  int heads_, kv_heads_, size_, window_;
  float factor_, soft_cap_, epsilon_;
  Vector query_norm_, key_norm_, value_norm_, sinks_;
  bool stores_, value_is_key_;
  int sharing_, longest_span_ = INT_MAX;
  size_t row_floats_;
};
BATON_OPERATION(Attend);

}  // namespace
}  // namespace baton
