// What all generated kernels share. TENSOR_CORES is 90 or 80 for the instructions of that
// architecture, and 0 for plain arithmetic and plain loads.

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <class Real>
__device__ inline Complex<Real> operator+(Complex<Real> x, Complex<Real> y) {
  return {x.re + y.re, x.im + y.im};
}

template <class Real>
__device__ inline Real multiply_add(Real x, Real y, Real sum) {
  return sum + x * y;
}

template <class Real>
__device__ inline Complex<Real> multiply_add(Complex<Real> x, Complex<Real> y, Complex<Real> sum) {
  return {sum.re + x.re * y.re - x.im * y.im, sum.im + x.re * y.im + x.im * y.re};
}

#if COMPLEX
typedef Complex<REAL> Value;
#else
typedef REAL Value;
#endif
typedef INDEX Index;

extern __shared__ __align__(128) Value memory[];

template <int N>
struct alignas(N * sizeof(Value)) Vector {
  Value at[N];
};

// Where a box lies in each array. An axis's last box is moved back to end with the axis, so that
// every address is valid; `skip` counts the indices that the box before it has had.
struct Place {
  Index at[ARRAYS];
  int skip[AXES];
};

struct Arrays {
  const Value* operand[ARRAYS - 1];
  Value* output;
  bool adds;
};

// Does nothing unless `is_mine`, and writes zero unless `is_live`. Without a branch, the compiler
// can work out addresses before a loop, and put the copies between its products.
template <int N>
__device__ inline void start_copy(Value* to, const Value* from, bool is_mine, bool is_live) {
#if TENSOR_CORES
  const unsigned address = __cvta_generic_to_shared(to);
  constexpr int BYTES = sizeof(Vector<N>);
  if constexpr (BYTES == 16)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; "
                 "@p cp.async.cg.shared.global" PREFETCH " [%0], [%1], 16, %2; }"
                 :
                 : "r"(address), "l"(from), "r"(is_live ? 16 : 0), "r"(int(is_mine)));
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; "
                 "@p cp.async.ca.shared.global" PREFETCH " [%0], [%1], %2, %3; }"
                 :
                 : "r"(address), "l"(from), "n"(BYTES), "r"(is_live ? BYTES : 0), "r"(int(is_mine)));
#else
  if (is_mine) *(Vector<N>*)to = is_live ? *(const Vector<N>*)from : Vector<N>{};
#endif
}

__device__ inline void end_copies() {
#if TENSOR_CORES
  asm volatile("cp.async.commit_group;" : : : "memory");
#endif
}

template <int STILL_RUNNING>
__device__ inline void await_copies() {
#if TENSOR_CORES
  asm volatile("cp.async.wait_group %0;" : : "n"(STILL_RUNNING) : "memory");
#endif
  __syncthreads();
}

// With PASSES, the cache is told to let go of these bytes first.
template <bool ADDS, bool PASSES, int N>
__device__ inline void store(Value* to, Vector<N> values) {
  if (ADDS) {
    const Vector<N> before = *(const Vector<N>*)to;
#pragma unroll
    for (int i = 0; i < N; i++) values.at[i] = values.at[i] + before.at[i];
  }
  if constexpr (PASSES && sizeof(values) == 16)
    __stcs((int4*)to, *(int4*)&values);
  else if constexpr (PASSES && sizeof(values) == 8)
    __stcs((int2*)to, *(int2*)&values);
  else
    *(Vector<N>*)to = values;
}
