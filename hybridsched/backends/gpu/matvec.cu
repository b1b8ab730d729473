// What the dense and the block-sparse matrix-vector kernels share.
// A matrix has elements of type ENTRY, and vectors have those of VALUE, which is no narrower.

typedef long long Index;

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
    Real re, im;
};

typedef ENTRY Entry;
typedef VALUE Value;

#define INLINE __device__ __forceinline__

constexpr unsigned WHOLE_WARP = 0xffffffffu;

template <class R> INLINE R conjugate(R a) { return a; }
template <class R> INLINE Complex<R> conjugate(Complex<R> a) { return {a.re, -a.im}; }

template <class R> INLINE R real_part(R a) { return a; }
template <class R> INLINE Complex<R> real_part(Complex<R> a) { return {a.re, 0}; }

template <class R> INLINE Complex<R> operator+(Complex<R> a, Complex<R> b) {
    return {a.re + b.re, a.im + b.im};
}

template <class A, class R> INLINE void add_product(R& sum, A a, R x) { sum += R(a) * x; }

template <class A, class R> INLINE void add_product(Complex<R>& sum, A a, Complex<R> x) {
    sum.re += R(a) * x.re;
    sum.im += R(a) * x.im;
}

template <class A, class R> INLINE void add_product(Complex<R>& sum, Complex<A> a, Complex<R> x) {
    sum.re += R(a.re) * x.re;
    sum.re -= R(a.im) * x.im;
    sum.im += R(a.re) * x.im;
    sum.im += R(a.im) * x.re;
}

template <class R> INLINE R from_partner(R a, int bit) {
    return __shfl_xor_sync(WHOLE_WARP, a, bit);
}

template <class R> INLINE Complex<R> from_partner(Complex<R> a, int bit) {
    return {from_partner(a.re, bit), from_partner(a.im, bit)};
}

// Every lane of a group of neighbours gets the group's sum.
template <int COUNT> INLINE Value group_sum(Value sum) {
#pragma unroll
    for (int bit = COUNT / 2; bit; bit /= 2) sum = sum + from_partner(sum, bit);
    return sum;
}

template <int BYTES> struct Word;
template <> struct Word<4> { typedef unsigned Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<16> { typedef uint4 Type; };

// For the matrix. LOAD is the intrinsic whose way of caching suits the kernel.
template <class T> INLINE T streamed(const T* address) {
    typedef typename Word<sizeof(T)>::Type Bits;
    union { Bits bits; T value; } both;
    both.bits = LOAD(reinterpret_cast<const Bits*>(address));
    return both.value;
}
