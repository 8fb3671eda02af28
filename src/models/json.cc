#include "models/json.h"

#include <nlohmann/json.hpp>

#include "platform/mapped_file.h"

namespace seqfuse::models {

Json Json::Parse(std::string_view text, const std::string& file) {
  Require(text.size() <= kMaxJsonBytes, file, " has ", text.size(),
          " bytes of JSON, and the limit is ", kMaxJsonBytes);
  try {
    return {std::make_shared<nlohmann::json>(nlohmann::json::parse(text)), file, true};
  } catch (const nlohmann::json::parse_error& error) {  // Its message may quote any bytes.
    Fail(file, " has invalid JSON at byte ", error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    Fail(file, " has a number that overflows");
  }
}

Json Json::Read(const std::filesystem::path& file) { return Parse(MappedFile(file).bytes(), file); }

Json::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Json::is_text() const { return *this && value_->is_string(); }

Json Json::operator[](const std::string& key) const {
  return Member(key, Has(key) ? &value_->at(key) : nullptr);
}

bool Json::Has(const std::string& key) const {
  if (!*this) return false;
  Expect(value_->is_object(), "an object");
  return value_->contains(key);
}

void Json::ForEachMember(FunctionRef<void(const std::string&, const Json&)> body) const {
  Expect(*this && value_->is_object(), "an object");
  for (auto member = value_->begin(); member != value_->end(); ++member)
    body(member.key(), Member(member.key(), &*member));
}

Json Json::PatchedWith(const Json& patch) const {
  auto merged = std::make_shared<nlohmann::json>(*value_);
  merged->merge_patch(*patch.value_);
  return {merged, patch.name_};
}

int64_t Json::size() const {
  Expect(*this && value_->is_array(), "an array");
  return std::ssize(*value_);
}

Json Json::At(int64_t index) const {
  return {{value_, index < size() ? &value_->at(index) : nullptr}, Concat(name_, '[', index, ']')};
}

const std::string& Json::Text() const {
  Expect(is_text(), "a string");
  return value_->get_ref<const std::string&>();
}

bool Json::FlagOr(bool otherwise) const {
  if (!*this) return otherwise;
  Expect(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

int64_t Json::Integer(Range allowed) const {
  const bool fits =
      *this && value_->is_number_unsigned() && allowed.contains(value_->get<int64_t>());
  if (!fits) Expect(false, Concat("an integer from ", allowed.begin, " to ", allowed.end - 1));
  return value_->get<int64_t>();
}

double Json::Positive() const {
  Expect(*this && value_->is_number() && value_->get<double>() > 0, "a positive number");
  return value_->get<double>();
}

Json Json::Member(const std::string& key, const nlohmann::json* value) const {
  return {{value_, value}, name_ + (is_root_ ? ": " : ".") + key};
}

void Json::Expect(bool is_right, std::string_view kind) const {
  if (is_right) return;
  Require(bool(*this), name_, " is missing");
  if (value_->is_structured()) Fail(name_, " must be ", kind, ", got an ", value_->type_name());
  Fail(name_, " must be ", kind, ", got ", value_->dump());
}

}  // namespace seqfuse::models
