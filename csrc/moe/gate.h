// What an expert computes between its two products, and its gradient, as chains.
#pragma once

#include "chain/chain.h"

namespace dt {

// The fields of Python's Gate.
struct Activation {
  std::string alg;
  double alpha, beta;
  bool gated, interleaved;
  double limit, up_offset;
  bool squared;
};

// The two parts of a pre-activation. An ungated one has only the first.
struct Halves {
  View gate, up;
};

class Gate {
 public:
  Gate(int isa, const Activation& activation);

  bool gated() const { return activation_.gated; }
  bool interleaved() const { return activation_.interleaved; }

  // `view` starts at a gate's column, in a matrix with so many of them.
  Halves split(const View& view, int64_t gates) const;

  // `buffer` has a float for each element.
  void activate(const Halves& x, const View& to, Extent extent, float* buffer) const;

  // The gradient of x, from that of the result. `buffer` has two floats for each element.
  void differentiate(const Halves& x, const View& gradient, const Halves& to, Extent extent, float* buffer) const;

 private:
  Activation activation_;
  Chain value_, factor_, gate_slope_, up_slope_, gate_is_free_, up_is_free_;
};

}  // namespace dt
