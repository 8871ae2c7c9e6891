// Looks each byte of `a` up in a table of 256 at `b`.
inline void look_up_bytes(void* out, const void* a, const void* b, const void* /*c*/, int count,
                          const LoopSettings& /*settings*/) {
  const auto* const bytes = static_cast<const std::uint8_t*>(a);
  const auto* const table = static_cast<const std::uint8_t*>(b);
  auto* const codes = static_cast<std::uint8_t*>(out);
  int at = 0;
#if defined(TORSHQ_IN_AVX512)
  // Without VBMI the table is 128 words, and a byte's lowest bit picks a half of its word.
  const __m512i parts[4] = {_mm512_loadu_si512(table), _mm512_loadu_si512(table + 64), _mm512_loadu_si512(table + 128),
                            _mm512_loadu_si512(table + 192)};
  for (; at + 64 <= count; at += 64) {
    const __m512i x = _mm512_loadu_si512(bytes + at);
    __m512i found[2];
    TORSHQ_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const __m512i low = odd != 0 ? _mm512_srli_epi16(x, 8) : x, index = _mm512_srli_epi16(low, 1);
      const __m512i word = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(low, _mm512_set1_epi16(0x80)),
                                                   _mm512_permutex2var_epi16(parts[0], index, parts[1]),
                                                   _mm512_permutex2var_epi16(parts[2], index, parts[3]));
      found[odd] = _mm512_mask_srli_epi16(word, _mm512_test_epi16_mask(low, _mm512_set1_epi16(1)), word, 8);
    }
    _mm512_storeu_si512(codes + at,
                        _mm512_mask_blend_epi8(0x5555555555555555U, _mm512_slli_epi16(found[1], 8), found[0]));
  }
#elif defined(TORSHQ_IN_AVX2)
  for (; at + 32 <= count; at += 32) {
    __m256i x = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + at)), found = _mm256_setzero_si256();
    TORSHQ_UNROLL
    for (int part = 0; part < 16; ++part) {  // an index from 16 up saturates into the top bit, which selects 0
      const __m256i entries = _mm256_broadcastsi128_si256(load_128_bits(table + 16 * part));
      found = _mm256_or_si256(found, _mm256_shuffle_epi8(entries, _mm256_adds_epu8(x, _mm256_set1_epi8(0x70))));
      x = _mm256_sub_epi8(x, _mm256_set1_epi8(16));
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes + at), found);
  }
#endif
  for (; at < count; ++at) codes[at] = table[bytes[at]];
}
