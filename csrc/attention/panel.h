// What each ISA gives a prompt's attention: an online softmax, over blocks of keys, for a panel of queries.
//
// Each query has a lane of its own. So keys and values are broadcast from their rows and never transposed, the softmax
// needs no sum across lanes, and a query's bits cannot depend on which others share its panel.
#pragma once

#include "base/types.h"

namespace dt {

// Blocks start at multiples of this whatever the tasks are, so that the bits stay the same.
inline constexpr int64_t kBlockKeys = 96;

// Keys are cut into slabs of words, whose rows lie a constant apart: a tile then needs one pointer for them all.
inline constexpr int64_t kSlabWords = 64, kSlabFloats = kBlockKeys * kSlabWords;

struct KeyRange {
  int64_t begin, end;
};

// A line is PanelKernels::width entries, one for each query. Scores are in units of ln 2.
struct QueryPanel {
  bool in_pairs;  // Whether each 32-bit word of the queries and keys is two channels of bf16.
  float scale;    // Of the scores, as it was given.

  int64_t words, value_channels;
  float* queries;        // A line for each word.
  float* sums;           // A line for each channel of the values: their sum so far, with weights of 2^(score - top).
  float *tops, *totals;  // A line each: the top score so far, and the sum of the weights.

  // A query sees the keys from its begin to its end, except where its row of the mask, if it has one, holds a zero.
  int32_t *begins, *ends;
  const char** masks;
  bool has_masks;
  KeyRange of_any, of_all;  // The union and the intersection of the queries' ranges.
};

// Up to kBlockKeys keys from `first` on, in slabs that are kSlabFloats apart, and the rows of their values.
struct KeyBlock {
  int64_t first, count;
  const float *keys, *values;
  int64_t value_stride;
};

struct PanelKernels {
  int64_t width;
  bool takes_pairs;  // Whether this CPU multiplies pairs of bf16, and gains by it.

  // Takes the queries as they were given, and each one's sink, or -infinity, in `tops`.
  void (*start)(const QueryPanel&) noexcept;

  // `scores` has room for kBlockKeys + 1 lines. A hidden key's value is multiplied by zero, which gives NaN unless it
  // is finite. `guarded` leaves those products out: it is slower, and otherwise gives the same bits.
  void (*add_block)(const QueryPanel&, const KeyBlock&, float* scores, bool guarded) noexcept;

  // Turns the sums into results, and says whether all are finite. A query that saw no key gets zeros.
  bool (*finish)(const QueryPanel&) noexcept;
};

}  // namespace dt
