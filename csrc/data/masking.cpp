// Masked language modelling. Each sequence is reordered by when its tokens become visible,
// so that what a layer may see is one key limit.
#include <algorithm>
#include <string>
#include <utility>

#include "batch.h"
#include "bindings.h"
#include "hash.h"

namespace {

struct Masking {
    double rate, mask_share, random_share;
    std::string hide;            // targets, mask or none
    std::vector<double> unmask;  // one share for each decoder layer
    double mix;
    std::string mix_by;  // token, sequence or blend
    int32_t mask_id, pad_id;
    std::vector<bool> is_special;  // by id
    uint64_t seed;
};

// Every draw is placed by a token's slot in its row, as written.
class RowMasker {
public:
    RowMasker(const Masking& masking, const std::vector<int32_t>& ordinary_ids, Batch& batch)
        : masking_(masking), ordinary_ids_(ordinary_ids), batch_(batch), hide_targets_(masking.hide == "targets"),
          hide_masks_(masking.hide != "none"), blend_(masking.mix_by == "blend"),
          mix_by_token_(masking.mix_by == "token") {}

    void add_row(const int32_t* ids, const int32_t* positions, int length, uint64_t sample) {
        ids_ = ids, sample_ = sample;
        inputs_.assign(ids, ids + length);
        roles_.assign(length, context);
        // One running fraction rounds every sequence's count without bias, and bounds the row's total.
        double owed = draws(Purpose::count).uniform(0);
        for (int start = 0, end; start < length && positions[start] >= 0; start = end) {
            for (end = start + 1; end < length && positions[end] > 0;) ++end;
            choose_targets(start, end, owed);
            emit(start, end);
        }
    }

private:
    enum Role : uint8_t { context, visible_target, hidden_target };

    Draws draws(Purpose purpose) const { return Draws(masking_.seed, sample_, purpose); }

    void choose_targets(int start, int end, double& owed) {
        slots_.clear();
        for (int slot = start; slot < end; ++slot) {
            require(static_cast<size_t>(ids_[slot]) < masking_.is_special.size(), "an id is outside the vocabulary");
            if (!masking_.is_special[ids_[slot]]) slots_.push_back(slot);
        }
        owed += masking_.rate * slots_.size();
        const size_t count = std::min(static_cast<size_t>(owed), slots_.size());
        owed -= count;

        const Draws choice = draws(Purpose::choice), replacement = draws(Purpose::replacement),
                    random_id = draws(Purpose::random_id), reveal = draws(Purpose::reveal);
        hidden_.clear();
        for (size_t i = 0; i < count; ++i) {
            std::swap(slots_[i], slots_[i + choice.below(start + i, slots_.size() - i)]);
            const int slot = slots_[i];
            const double kind = replacement.uniform(slot);
            const bool is_masked = kind < masking_.mask_share;
            if (is_masked)
                inputs_[slot] = masking_.mask_id;
            else if (kind < masking_.mask_share + masking_.random_share)
                inputs_[slot] = ordinary_ids_[random_id.below(slot, ordinary_ids_.size())];
            const bool is_hidden = hide_targets_ || (hide_masks_ && is_masked);
            roles_[slot] = is_hidden ? hidden_target : visible_target;
            if (is_hidden) hidden_.emplace_back(reveal.uniform(slot), slot);
        }
        std::sort(hidden_.begin(), hidden_.end());
    }

    void emit(int start, int end) {
        slots_.clear();
        for (int slot = start; slot < end; ++slot)
            if (roles_[slot] != hidden_target) slots_.push_back(slot);
        const auto visible = static_cast<int32_t>(slots_.size());
        for (const auto& [reveal, slot] : hidden_) slots_.push_back(slot);

        const size_t first = batch_.input_ids.size();
        batch_.resize_tokens(first + slots_.size(), masking_.pad_id);
        int32_t limit = 0;
        for (size_t level = 0; level < batch_.limits.size(); ++level) {
            const std::pair<double, int> share{level == 0 ? 0.0 : masking_.unmask[level - 1], -1};
            limit = visible + (std::lower_bound(hidden_.begin(), hidden_.end(), share) - hidden_.begin());
            std::fill(batch_.limits[level].begin() + first, batch_.limits[level].end(), limit);
        }

        const Draws token_key = draws(Purpose::token_key), mix = draws(Purpose::mix);
        for (size_t i = 0; i < slots_.size(); ++i) {
            const int slot = slots_[i];
            batch_.input_ids[first + i] = inputs_[slot];
            batch_.positions[first + i] = slot - start;
            batch_.dropout_keys[first + i] = token_key.dropout_key(slot);
            if (roles_[slot] == context) continue;
            batch_.target_rows.push_back(static_cast<int32_t>(first + i));
            batch_.target_limits.push_back(limit);
            batch_.labels.push_back(ids_[slot]);
            batch_.masked.push_back(inputs_[slot] == masking_.mask_id);
            const bool from_decoder = mix.uniform(mix_by_token_ ? slot : start) < masking_.mix;
            batch_.from_decoder.push_back(blend_ ? masking_.mix : from_decoder);
        }
        batch_.end_sequence();
    }

    const Masking& masking_;
    const std::vector<int32_t>& ordinary_ids_;
    Batch& batch_;
    const bool hide_targets_, hide_masks_, blend_, mix_by_token_;
    const int32_t* ids_ = nullptr;
    uint64_t sample_ = 0;
    std::vector<int32_t> inputs_;
    std::vector<Role> roles_;
    std::vector<int> slots_;
    std::vector<std::pair<double, int>> hidden_;  // the draw that reveals each hidden token, and its slot
};

class Masker {
public:
    explicit Masker(Masking masking) : masking_(std::move(masking)) {
        for (size_t id = 0; id < masking_.is_special.size(); ++id)
            if (!masking_.is_special[id]) ordinary_ids_.push_back(static_cast<int32_t>(id));
        require(!ordinary_ids_.empty(), "the vocabulary holds only special tokens");
    }

    py::dict mask(Array<int32_t> ids, Array<int32_t> positions, Array<int64_t> samples, int64_t tokens,
                  int64_t targets, int64_t multiple) const {
        require(ids.ndim() == 2 && positions.size() == ids.size() && samples.size() == ids.shape(0),
                "need ids and positions as [rows, length], and a sample for each row");
        const int64_t rows = ids.shape(0), length = ids.shape(1);
        require(length > 0 && multiple > 0, "the length and the multiple must be positive");
        const int32_t *all_ids = ids.data(), *all_positions = positions.data();
        const int64_t* numbers = samples.data();
        Batch batch(1 + masking_.unmask.size());
        {
            py::gil_scoped_release release;
            RowMasker masker(masking_, ordinary_ids_, batch);
            for (int64_t row = 0; row < rows; ++row)
                masker.add_row(all_ids + row * length, all_positions + row * length, length, numbers[row]);
            batch.fill({tokens, targets, multiple}, masking_.pad_id, length);
        }
        return std::move(batch).to_python();
    }

private:
    Masking masking_;
    std::vector<int32_t> ordinary_ids_;
};

}  // namespace

void bind_masking(py::module_& module) {
    using namespace py::literals;
    py::class_<Masking>(module, "Masking")
        .def(py::init<double, double, double, std::string, std::vector<double>, double, std::string, int32_t, int32_t,
                      std::vector<bool>, uint64_t>(),
             "rate"_a, "mask_share"_a, "random_share"_a, "hide"_a, "unmask"_a, "mix"_a, "mix_by"_a, "mask_id"_a,
             "pad_id"_a, "is_special"_a, "seed"_a);
    py::class_<Masker>(module, "Masker")
        .def(py::init<Masking>())
        .def("mask", &Masker::mask, "ids"_a.noconvert(), "positions"_a.noconvert(), "samples"_a.noconvert(),
             "tokens"_a, "targets"_a, "multiple"_a);
}
