// What objectives need to know about each id.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "require.h"

struct Vocabulary {
    int32_t mask_id, pad_id, cls_id, sep_id;  // `cls_id` is negative if nothing opens a sequence, as in T5
    std::vector<uint8_t> is_special;
    // Where words break, as megabpdec/objectives/words.py explains. Empty if no objective masks words.
    std::vector<uint8_t> heads, tails;
    std::vector<int32_t> ordinary_ids;

    Vocabulary(int32_t mask, int32_t pad, int32_t cls, int32_t sep, std::vector<uint8_t> special,
               std::vector<uint8_t> head_bits, std::vector<uint8_t> tail_bits)
        : mask_id(mask), pad_id(pad), cls_id(cls), sep_id(sep), is_special(std::move(special)),
          heads(std::move(head_bits)), tails(std::move(tail_bits)) {
        for (size_t id = 0; id < is_special.size(); ++id)
            if (!is_special[id]) ordinary_ids.push_back(static_cast<int32_t>(id));
        require(!ordinary_ids.empty(), "the vocabulary holds only special tokens");
    }

    bool has_cls() const { return cls_id >= 0; }
    int32_t decoder_start_id() const { return has_cls() ? cls_id : pad_id; }
    bool knows_words() const { return heads.size() == is_special.size() && tails.size() == is_special.size(); }

    void check_ids(const int32_t* ids, int count) const {
        const auto size = static_cast<uint32_t>(is_special.size());
        int outside = 0;
        for (int i = 0; i < count; ++i) outside |= static_cast<uint32_t>(ids[i]) >= size;
        require(!outside, "an id is outside the vocabulary");
    }
};
