// Products of matrices of different sizes, from the table that model/ragged.py describes.
// It follows kernels.cu, for its types, and the fields' numbers are defined by the caller.
// A block makes one product. Neighbouring threads take neighbouring elements of the result, so
// they share the left factor's loads and read the right one's rows together.

extern "C" __global__ void ragged(const i64* table, i64 count) {
    const i64* fields = table + blockIdx.x;
    const char* a = (const char*)fields[FIELD_A * count];
    const char* b = (const char*)fields[FIELD_B * count];
    Value* c = (Value*)fields[FIELD_C * count];
    const i64 a_row = fields[FIELD_A_ROW * count], a_column = fields[FIELD_A_COLUMN * count];
    const i64 b_row = fields[FIELD_B_ROW * count], b_column = fields[FIELD_B_COLUMN * count];
    const int depth = (int)fields[FIELD_DEPTH * count];
    const int columns = (int)fields[FIELD_COLUMNS * count];
    const int elements = (int)fields[FIELD_ROWS * count] * columns;
    for (int at = threadIdx.x; at < elements; at += blockDim.x) {
        const char* left = a + at / columns * a_row;
        const char* right = b + at % columns * b_column;
        Sum sum = Sum();
        for (int term = 0; term < depth; ++term, left += a_column, right += b_row) {
            const Sum x = *(const Value*)left, y = *(const Value*)right;
            sum = sum + x * y;
        }
        c[at] = (Value)sum;
    }
}
