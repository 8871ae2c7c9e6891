// How much precision float matrix products may give up for speed.
#pragma once

namespace torshq {

// The type to which a GPU may round the operands of f32 matmuls and convolutions. Sums stay f32; the CPU never rounds.
enum class MatmulPrecision { f32, tf32, bf16, f16 };

}  // namespace torshq
