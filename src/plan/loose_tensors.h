#pragma once

#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "plan/description.h"

namespace seqfuse::detail {

// Any operator's Tensors struct together with its lists, for callers that go by names.
class LooseTensors {
 public:
  LooseTensors() = default;
  explicit LooseTensors(const Description& description)
      : description_(&description), bytes_(description.tensors_size) {
    std::memcpy(bytes_.data(), description.no_tensors.get(), bytes_.size());
  }
  LooseTensors(LooseTensors&&) = default;
  LooseTensors& operator=(const LooseTensors& other) {
    if (this == &other) return *this;
    description_ = other.description_;
    bytes_ = other.bytes_;
    lists_ = other.lists_;
    lengths_ = other.lengths_;
    PointAtLists();
    return *this;
  }

  // Makes the lists long enough for these places, once. A list of gradients gets as long as the
  // list that they are the gradients of.
  template <class Places>
  void MakeRoom(const Places& places) {
    const std::vector<Slot>& slots = description_->slots;
    for (const Place& place : places) {
      if (!slots[place.slot].is_list) continue;
      lengths_.resize(slots.size());
      lengths_[place.slot] = std::max(lengths_[place.slot], place.entry + 1);
    }
    size_t total = 0;
    for (size_t slot = 0; slot < lengths_.size(); ++slot) {
      const int like = slots[slot].like;
      if (lengths_[slot] > 0 && like >= 0)
        lengths_[slot] = std::max(lengths_[slot], lengths_[like]);
      total += lengths_[slot];
    }
    lists_.resize(total);
    PointAtLists();
  }

  const void* get() const { return bytes_.data(); }
  const Tensor& operator[](Place place) const {
    return description_->slots[place.slot].In(get())[place.entry];
  }
  Tensor& operator[](Place place) { return const_cast<Tensor&>(std::as_const(*this)[place]); }

 private:
  void PointAtLists() {
    for (size_t slot = 0, first = 0; first < lists_.size(); first += lengths_[slot++]) {
      if (lengths_[slot] == 0) continue;
      description_->slots[slot].Writable(bytes_.data(),
                                         std::span(lists_).subspan(first, lengths_[slot]));
    }
  }

  const Description* description_ = nullptr;
  std::vector<std::byte> bytes_;
  std::vector<Tensor> lists_;
  std::vector<size_t> lengths_;  // By slot; empty if there are no lists.
};

}  // namespace seqfuse::detail
