// What every linear kernel does with finished sums: out = relu(sum + bias) + residual.

struct Place {
  int token, row;
};

struct Epilogue {
  View out, bias, residual;
  int relu;

  DEVICE float rectified(float sum) const { return relu && sum < 0.0f ? 0.0f : sum; }

  // A place past the last reads the last one's operands and stores nothing, so that the loads go
  // together, with no branch or store between them.
  template <int COUNT, typename PlaceOf>
  DEVICE void operator()(float (&sums)[COUNT], PlaceOf place_of, Place last) const {
    auto add = [&](View operand, int last_token) {
      UNROLL for (int i = 0; i < COUNT; ++i) {
        const Place place = place_of(i);
        sums[i] += operand(smaller(place.token, last_token), smaller(place.row, last.row));
      }
    };
    if (bias) add(bias, 0);
    UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = rectified(sums[i]);
    if (residual) add(residual, last.token);
    // All places are known before any store, since an expert's are loaded. Others lie at fixed
    // distances from the first, so that only its address is costly to work out.
    Place places[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) places[i] = place_of(i);
    const Place first = places[0];
    const View from_first = {out.address(first.token, first.row), out.stride};
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const Place place = places[i];
      float* target = from_first.address(place.token - first.token, place.row - first.row);
      if (place.token <= last.token && place.row <= last.row) *target = sums[i];
    }
  }

  // The same, storing that many tokens further down.
  DEVICE Epilogue below(i64 tokens) const {
    return {{out.address(tokens, 0), out.stride}, bias, residual, relu};
  }
};
