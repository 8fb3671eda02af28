#include "plan/description.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "base/fail.h"

namespace seqfuse::detail {
namespace {

std::vector<std::string> Split(std::string_view text, char separator) {
  std::vector<std::string> words;
  // Not through a stream, which would take a failed allocation for the end of the text.
  for (size_t start = 0; start < text.size(); start += words.back().size() + 1) {
    words.emplace_back(text.substr(start, text.find(separator, start) - start));
  }
  return words;
}

Axis ParseAxis(std::string_view word, std::vector<std::string>& names) {
  Axis axis;
  if (word == "_") return axis;
  for (const std::string& choice : Split(word, '|')) {
    if (std::isdigit(choice[0]) != 0) {
      axis.otherwise = std::stoll(choice);
      continue;
    }
    if (std::ranges::find(names, choice) == names.end()) names.push_back(choice);
    axis.choices.push_back(static_cast<int>(std::ranges::find(names, choice) - names.begin()));
  }
  return axis;
}

void ParsePattern(Slot& slot, std::vector<std::string>& names) {
  slot.axes.clear();
  for (std::string word : Split(slot.pattern, ' ')) {
    const char suffix = word.back();
    if (suffix == ':' || suffix == '?') word.pop_back();
    if (word == "...") {
      slot.has_leading = true;
    } else if (suffix == ':') {
      slot.length = ParseAxis(word, names);
    } else {
      if (suffix == '?') slot.optional_axis = static_cast<int>(slot.axes.size());
      slot.axes.push_back(ParseAxis(word, names));
    }
  }
}

std::vector<Description::Overwrite> FindOverwrites(const std::vector<Slot>& slots) {
  std::vector<Description::Overwrite> overwrites;
  for (const Slot& output : slots) {
    for (const Slot& input : slots) {
      if (Mentions(output.in_place, input.name) && !input.has(kForwardOnly))
        overwrites.push_back({output, input});
    }
  }
  return overwrites;
}

void CheckSlotNames(const Description& description, std::string_view list) {
  for (const std::string& name : Split(list, ' '))
    Require(description.Find(name) >= 0, description.name, " has no slot named ", name);
}

}  // namespace

Slot Slot::Like(std::string_view slot) && {
  like_name = slot;
  return std::move(*this);
}

Slot Slot::InPlace(std::string_view slots) && {
  in_place = slots;
  return std::move(*this);
}

std::string Slot::EntryName(size_t entry) const {
  return is_list ? name + '[' + std::to_string(entry) + ']' : name;
}

void Extents::Set(std::string_view name, int64_t extent) {
  const auto found = std::ranges::find(*names_, name);
  if (found != names_->end()) values[found - names_->begin()] = extent;
}

void Description::Finish() {
  for (Slot& slot : slots) {
    ParsePattern(slot, extent_names);
    if (slot.has(kWeight)) slot.traits |= kLearned;
    slot.like = Find(slot.like_name);
    if (is_backward())
      continue;  // Its names are derived, and some are of slots that it leaves out.
    CheckSlotNames(*this, slot.like_name);
    CheckSlotNames(*this, slot.in_place);
  }
  for (const Implementation& implementation : implementations) {
    const Abilities& can = implementation.abilities;
    for (const std::string_view list : {can.any_dtype, can.any_strides, can.adds_to})
      CheckSlotNames(*this, list);
  }
  if (!is_backward()) overwrites = FindOverwrites(slots);
  no_tensors = new_tensors(nullptr);
  Require(extent_names.size() <= Extents::kCapacity, name, " names too many extents");
}

int Description::Find(std::string_view slot) const {
  const auto found = std::ranges::find(slots, slot, &Slot::name);
  return found == slots.end() ? -1 : static_cast<int>(found - slots.begin());
}

Place Description::FindEntry(std::string_view entry) const {
  constexpr size_t kMaxEntries = 1 << 16;
  const size_t bracket = std::min(entry.find('['), entry.size());
  Place place = {Find(entry.substr(0, bracket)), 0};
  Require(place.slot >= 0, "there is no tensor or option named ", entry.substr(0, bracket));
  if (bracket < entry.size()) std::from_chars(&entry[bracket] + 1, &entry.back() + 1, place.entry);
  const Slot& slot = slots[place.slot];
  Require(place.entry < kMaxEntries && slot.EntryName(place.entry) == entry, slot.name,
          slot.is_list ? " must be a list of arrays" : " must be one array");
  return place;
}

std::string_view Description::CpuOnlyArgument(const void* tensors, const void* values) const {
  for (const Slot& slot : slots) {
    if (slot.has(kCpuOnly) && std::ranges::any_of(slot.In(tensors), &Tensor::operator bool))
      return slot.name;
  }
  for (const Option& option : options) {
    if (std::ranges::count(option.cpu_only, option.get(values)) > 0) return option.name;
  }
  return {};
}

bool Description::AllowsBFloat16(DType data, const void* values) const {
  return data == DType::kBFloat16 || std::ranges::any_of(options, [&](const Option& option) {
           return option.allows_bfloat16 && option.get(values) == OptionValue(true);
         });
}

std::string Option::Expectation() const {
  constexpr std::array kTypes = {"", "a bool", "an integer", "a number"};
  std::string text = choices.empty() ? kTypes[type.index()] : "one of";
  for (const std::string_view choice : choices) text += Concat(" '", choice, "'");
  return text;
}

bool Mentions(std::string_view list, std::string_view word) {
  for (size_t start = 0; start < list.size();) {
    const size_t end = std::min(list.find(' ', start), list.size());
    if (list.substr(start, end - start) == word) return true;
    start = end + 1;
  }
  return false;
}

Description DeriveBackward(const Description& forward) {
  Description backward = forward;
  backward.name += "_backward";
  backward.forward = &forward;
  backward.updates = nullptr;
  backward.slots.clear();
  for (Slot slot : forward.slots) {
    if (slot.role == Role::kOutput ? !slot.has(kKept) : slot.has(kForwardOnly)) continue;
    if (slot.role == Role::kOutput) slot.role = Role::kInput;
    slot.traits |= kChecked;
    slot.like_name.clear();
    backward.slots.push_back(slot);
  }
  // Incoming gradients come first, so that they bind the extents of the outgoing ones.
  for (const Role role : {Role::kOutput, Role::kInput}) {
    for (const Slot& source : forward.slots) {
      if (source.role != role || !source.differentiable()) continue;
      Slot gradient = source;
      gradient.name = "grad." + source.name;
      gradient.offset += forward.tensors_size;
      gradient.is_gradient = true;
      gradient.in_place.clear();
      if (role == Role::kOutput) {
        gradient.role = Role::kInput;
        gradient.like_name.clear();
      } else {
        gradient.role = Role::kOutput;
        gradient.traits |= kOptional;
        gradient.like_name = source.name;
        // Where an output may overwrite an input, their gradients may share memory too.
        for (const Slot& output : forward.slots) {
          if (Mentions(output.in_place, source.name)) gradient.in_place += " grad." + output.name;
        }
      }
      backward.slots.push_back(gradient);
    }
  }
  return backward;
}

}  // namespace seqfuse::detail
