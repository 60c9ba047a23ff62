#define FOR_ITEM(i, n) unsigned i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)

extern "C" __global__ void normalize(const unsigned char* pixels, float* y, unsigned n) {
    FOR_ITEM(i, n) y[i] = pixels[i] / 127.5f - 1.0f;
}

extern "C" __global__ void relu(const float* x, float* y, unsigned n) {
    FOR_ITEM(i, n) y[i] = x[i] > 0.0f ? x[i] : 0.0f;
}

// One thread for each row, which it keeps sorted by insertion.
extern "C" __global__ void top_k(const float* scores, float* best, unsigned* classes, unsigned rows,
                                 unsigned width, unsigned k) {
    FOR_ITEM(row, rows) {
        scores += row * width, best += row * k, classes += row * k;
        for (unsigned c = 0; c < width; c++) {
            unsigned place = c < k ? c : k;
            for (; place > 0 && best[place - 1] < scores[c]; place--) {
                if (place < k) best[place] = best[place - 1], classes[place] = classes[place - 1];
            }
            if (place < k) best[place] = scores[c], classes[place] = c;
        }
    }
}
