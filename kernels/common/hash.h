// The twin of dtypesweep/arrays.py.

DEVICE u64 hash_word(u64 word, u64 position) {
  word += (position + 1) * 0x9E3779B97F4A7C15ull;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ word >> 27) * 0x94D049BB133111EBull;
  return word ^ word >> 31;
}
