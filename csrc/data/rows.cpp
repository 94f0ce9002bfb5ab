// Cutting a dataset into rows, and reading them. A row is a range of the .bin file.
#include <algorithm>
#include <cstring>

#include "bindings.h"

namespace {

// The .idx format doesn't align its arrays.
template <class T>
class Unaligned {
public:
    explicit Unaligned(const Array<T>& array)
        : owner_(array), bytes_(static_cast<const char*>(owner_.data())), size_(array.size()) {}
    int64_t size() const { return size_; }
    int64_t operator[](int64_t index) const {
        require(index >= 0 && index < size_, "its index points outside itself");
        T value;
        std::memcpy(&value, bytes_ + index * sizeof(T), sizeof(T));
        return value;
    }

private:
    py::array owner_;
    const char* bytes_;
    int64_t size_;
};

struct Framing {
    int32_t cls, sep, pad;
    int64_t vocab_size;
    int64_t length;
    bool separate_documents;  // [CLS] a [SEP] [CLS] b [SEP] as two sequences, else [CLS] a [SEP] b [SEP] as one
};

class RowReader {
public:
    RowReader(py::array tokens, Array<int32_t> lengths, Array<int64_t> pointers, Array<int64_t> boundaries,
              Framing framing)
        : tokens_(tokens), data_(tokens.data()), size_(tokens.size()), width_(tokens.itemsize()),
          is_signed_(tokens.dtype().kind() == 'i'), lengths_(lengths), pointers_(pointers),
          boundaries_(boundaries), framing_(framing) {
        require(framing.length > 2, "a row needs room for [CLS], [SEP] and a token");
    }

    // Where each row starts, then where the last ends. Only a sentence longer than a row is ever cut.
    Array<int64_t> index(int64_t first_document, int64_t end_document) const {
        std::vector<int64_t> starts;
        {
            py::gil_scoped_release release;
            int64_t offset = document_start(first_document), room = 0;
            for (int64_t document = first_document; document < end_document; ++document) {
                require(boundaries_[document] <= boundaries_[document + 1], "its documents are out of order");
                room -= has_tokens(document) ? (framing_.separate_documents ? 2 : 1) : 0;
                for (int64_t s = boundaries_[document]; s < boundaries_[document + 1]; ++s) {
                    int64_t left = lengths_[s];
                    require(left >= 0 && pointers_[s] == offset * width_ && offset + left <= size_,
                            "its sequences are not back to back");
                    if (left <= framing_.length - 2 && left > std::max<int64_t>(room, 0)) room = 0;
                    while (left > 0) {
                        if (room <= 0) {
                            starts.push_back(offset);
                            room = framing_.length - 2;
                        }
                        const int64_t taken = std::min(left, room);
                        left -= taken, room -= taken, offset += taken;
                    }
                }
            }
            starts.push_back(offset);
        }
        return to_array(std::move(starts));
    }

    // Tokens and positions for the given ranges. Position 0 opens a sequence, and -1 marks an unused slot.
    py::tuple read(Array<int64_t> starts, Array<int64_t> ends) const {
        require(starts.size() == ends.size(), "need an end for each start");
        const int64_t count = starts.size(), length = framing_.length;
        const int64_t *from = starts.data(), *to = ends.data();
        std::vector<int32_t> ids(count * length, framing_.pad), positions(count * length, -1);
        {
            py::gil_scoped_release release;
            for (int64_t row = 0; row < count; ++row)
                read_row(from[row], to[row], &ids[row * length], &positions[row * length]);
        }
        return py::make_tuple(to_array(std::move(ids)).reshape({count, length}),
                              to_array(std::move(positions)).reshape({count, length}));
    }

private:
    void read_row(int64_t offset, int64_t end, int32_t* ids, int32_t* positions) const {
        require(0 <= offset && offset <= end && end <= size_, "a row lies outside it");
        int64_t slot = 0;
        int32_t position = 0;
        const auto put = [&](int32_t id) {
            require(slot < framing_.length, "a row doesn't match its index");
            ids[slot] = id;
            positions[slot++] = position++;
        };
        for (int64_t document = document_at(offset); offset < end; ++document) {
            const int64_t stop = std::min(end, document_start(document + 1)), first_slot = slot;
            if (framing_.separate_documents) position = 0;
            for (; offset < stop; ++offset) {
                const int64_t id = token(offset);
                require(id >= 0 && id < framing_.vocab_size, "it holds an id outside the tokenizer's vocabulary");
                // Other tools store their own framing, which ours replaces.
                if (id == framing_.cls || id == framing_.sep || id == framing_.pad) continue;
                if (position == 0) put(framing_.cls);
                put(static_cast<int32_t>(id));
            }
            if (slot > first_slot) put(framing_.sep);
        }
    }

    int64_t token(int64_t offset) const {
        switch (width_) {
            case 1: return is_signed_ ? at<int8_t>(offset) : at<uint8_t>(offset);
            case 2: return is_signed_ ? at<int16_t>(offset) : at<uint16_t>(offset);
            case 4: return at<int32_t>(offset);
            default: return at<int64_t>(offset);
        }
    }

    template <class T>
    int64_t at(int64_t offset) const {
        return static_cast<const T*>(data_)[offset];
    }

    int64_t document_start(int64_t document) const {
        const int64_t sequence = boundaries_[document];
        return sequence == pointers_.size() ? size_ : pointers_[sequence] / width_;
    }

    bool has_tokens(int64_t document) const { return document_start(document + 1) > document_start(document); }

    int64_t document_at(int64_t offset) const {
        int64_t low = 0, high = boundaries_.size() - 1;
        while (high - low > 1) {
            const int64_t middle = (low + high) / 2;
            (document_start(middle) <= offset ? low : high) = middle;
        }
        return low;
    }

    py::array tokens_;
    const void* data_;
    int64_t size_, width_;
    bool is_signed_;
    Unaligned<int32_t> lengths_;
    Unaligned<int64_t> pointers_, boundaries_;
    Framing framing_;
};

}  // namespace

void bind_rows(py::module_& module) {
    py::class_<Framing>(module, "Framing")
        .def(py::init<int32_t, int32_t, int32_t, int64_t, int64_t, bool>(), py::arg("cls"), py::arg("sep"),
             py::arg("pad"), py::arg("vocab_size"), py::arg("length"), py::arg("separate_documents"));
    py::class_<RowReader>(module, "RowReader")
        .def(py::init<py::array, Array<int32_t>, Array<int64_t>, Array<int64_t>, Framing>(),
             py::arg("tokens").noconvert(), py::arg("lengths").noconvert(), py::arg("pointers").noconvert(),
             py::arg("boundaries").noconvert(), py::arg("framing"))
        .def("index", &RowReader::index, py::arg("first_document"), py::arg("end_document"))
        .def("read", &RowReader::read, py::arg("starts").noconvert(), py::arg("ends").noconvert());
}
