// What the kernels of batched factorisations share. It follows block_machine.cu. The caller defines
// REAL, IS_COMPLEX, and the fields and flags that backends/small_solves.py describes.

typedef long long i64;
typedef REAL Real;

const unsigned WHOLE_WARP = 0xffffffff;

__device__ inline Real not_a_number() { return __int_as_float(0x7fc00000); }
__device__ inline bool is_finite(Real x) { return x - x == 0; }
__device__ inline Real from_lane(Real x, int lane, int lanes) {
  return __shfl_sync(WHOLE_WARP, x, lane, lanes);
}

#if IS_COMPLEX
struct alignas(2 * sizeof(Real)) Value {
  Real re, im;
};

__device__ inline Value value_of(Real re, Real im = 0) { return {re, im}; }
__device__ inline Real real_part(Value x) { return x.re; }
__device__ inline Real imaginary_part(Value x) { return x.im; }
__device__ inline Value operator*(Value x, Real y) { return {x.re * y, x.im * y}; }
__device__ inline Value operator*(Value x, Value y) {
  return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}
__device__ inline void subtract_product(Value& sum, Value x, Value y) {
  sum = {sum.re - x.re * y.re + x.im * y.im, sum.im - x.re * y.im - x.im * y.re};
}
__device__ inline Real magnitude(Value x) { return fabs(x.re) + fabs(x.im); }
__device__ inline Value reciprocal(Value x) {
  const Real scale = 1 / magnitude(x), re = x.re * scale, im = x.im * scale;
  return Value{re, -im} * (scale / (re * re + im * im));
}
__device__ inline Value from_lane(Value x, int lane, int lanes) {
  return {from_lane(x.re, lane, lanes), from_lane(x.im, lane, lanes)};
}
#else
typedef Real Value;

__device__ inline Value value_of(Real re, Real = 0) { return re; }
__device__ inline Real real_part(Value x) { return x; }
__device__ inline Real imaginary_part(Value) { return 0; }
__device__ inline void subtract_product(Value& sum, Value x, Value y) { sum -= x * y; }
__device__ inline Real magnitude(Value x) { return fabs(x); }
__device__ inline Value reciprocal(Value x) { return 1 / x; }
#endif

__device__ inline Value conjugate(Value x) { return value_of(real_part(x), -imaginary_part(x)); }
__device__ inline Value spoilt() { return value_of(not_a_number(), not_a_number()); }
__device__ inline bool can_divide(Value x) { return magnitude(x) > 0 && is_finite(magnitude(x)); }
__device__ inline bool is_positive(Real x) { return x > 0 && is_finite(x); }

// The square root of a pivot and its reciprocal, each refined so that exact cases stay exact.
struct Root {
  Real value, inverse;

  __device__ explicit Root(Real pivot) {
    const Real guess = rsqrt(pivot), rough = pivot * guess;
    value = fma(fma(-rough, rough, pivot), Real(0.5) * guess, rough);
    inverse = fma(fma(-value, guess, Real(1)), guess, guess);
  }
};

// A row's claim to be the pivot. The first of the largest wins, and NaN counts as zero.
struct Claim {
  Real size;
  int row;

  __device__ static Claim of(Value x, int row, bool may_win) {
    return {may_win ? fmax(magnitude(x), Real(0)) : Real(-1), row};
  }

  __device__ void meet(Claim other) {
    if (other.size > size || (other.size == size && other.row < row)) *this = other;
  }

  template <int LANES_>
  __device__ void meet_lanes() {
#pragma unroll
    for (int gap = LANES_ / 2; gap; gap /= 2)
      meet({__shfl_xor_sync(WHOLE_WARP, size, gap), __shfl_xor_sync(WHOLE_WARP, row, gap)});
  }
};

struct Strided {
  const char* corner;
  i64 down, across;

  __device__ const Value* at(int i, int j) const {
    return (const Value*)(corner + i * down + j * across);
  }
  __device__ Strided transposed(bool is_wanted) const {
    return is_wanted ? Strided{corner, across, down} : *this;
  }
};

struct Job {
  i64 count, flags, longest, widest;
  int* any_failed;   // in the host's memory
  const i64* table;  // a row for each field, or null for fields in equal steps
  i64 firsts[FIELDS], steps[FIELDS];

  __device__ i64 field(int number, i64 entry) const {
    return table ? table[number * count + entry] : firsts[number] + entry * steps[number];
  }
  __device__ Strided matrix(int number, i64 entry) const {
    return {(const char*)field(number, entry), field(number + 1, entry), field(number + 2, entry)};
  }
  __device__ void report(i64 entry, int status) const {
    if (int* own = (int*)field(FIELD_STATUS, entry)) *own = status;
    if (status) *any_failed = 1;
  }
};

__device__ inline Value* shared_values() { return shared_at<Value>(shared_start()); }
