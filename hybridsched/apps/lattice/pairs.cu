// Complex arithmetic on float2 and double2.

#define INLINE __device__ __forceinline__

template <class To, class From> INLINE To converted(From v) {
    return To{static_cast<decltype(To::x)>(v.x), static_cast<decltype(To::x)>(v.y)};
}

// sum + factor * v, for a real factor.
template <class Pair> INLINE Pair add_scaled(Pair sum, decltype(Pair::x) factor, Pair v) {
    return Pair{sum.x + factor * v.x, sum.y + factor * v.y};
}

template <class Pair> INLINE Pair add_product(Pair sum, Pair u, Pair v) {
    return Pair{sum.x + u.x * v.x - u.y * v.y, sum.y + u.x * v.y + u.y * v.x};
}

template <class Pair> INLINE Pair conjugate(Pair v) { return Pair{v.x, -v.y}; }

// Times a power of i.
template <class Pair> INLINE Pair turned(Pair v, int power) {
    const Pair once = power & 1 ? Pair{-v.y, v.x} : v;
    return power & 2 ? Pair{-once.x, -once.y} : once;
}
