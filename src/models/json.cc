#include "models/json.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "platform/mapped_file.h"

namespace seqfuse::models {
namespace {

bool IsNoFiniteDouble(std::string_view word) {
  double value = 0;
  return word == "NaN" || word == "Infinity" || word == "-Infinity" ||
         std::from_chars(word.data(), word.data() + word.size(), value).ec ==
             std::errc::result_out_of_range;
}

// A document with quotes around each such word that is not in a string.
struct StrictText {
  explicit StrictText(std::string_view given) {
    for (size_t begin = 0, end = 0; begin < given.size(); begin = end) {
      if (given[begin] == '"') {
        for (++end; end < given.size() && given[end] != '"';) end += given[end] == '\\' ? 2 : 1;
        text += given.substr(begin, ++end - begin);
        continue;
      }
      end = std::max(begin + 1, given.find_first_of("\"[]{},: \t\r\n", begin));
      const std::string_view word = given.substr(begin, end - begin);
      const bool is_quoted = IsNoFiniteDouble(word);
      if (is_quoted) AddQuote();
      text += word;
      if (is_quoted) AddQuote();
    }
  }

  void AddQuote() {
    added.push_back(text.size());
    text += '"';
  }

  std::string text;
  std::vector<size_t> added;  // Where those quotes are in it.
};

std::string LineAndColumn(std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  const size_t line_start = before.rfind('\n') + 1;  // 0 if there is none.
  return Concat("line ", 1 + std::ranges::count(before, '\n'), ", column ",
                1 + before.size() - line_start);
}

}  // namespace

Json Json::Parse(std::string_view text, const std::string& file) {
  Require(text.size() <= kMaxJsonBytes, file, " has ", text.size(),
          " bytes of JSON, and the limit is ", kMaxJsonBytes);
  const StrictText strict(text);
  try {
    return {std::make_shared<nlohmann::json>(nlohmann::json::parse(strict.text)), file, true};
  } catch (const nlohmann::json::parse_error& error) {  // Its message may quote any bytes.
    const size_t offset = error.byte - 1;
    const auto added = std::ranges::lower_bound(strict.added, offset) - strict.added.begin();
    Fail(file, " has invalid JSON at ", LineAndColumn(text, offset - added),
         "; it must be plain JSON in UTF-8");
  } catch (const nlohmann::json::out_of_range&) {  // Right after a byte order mark.
    Fail(file, " has a number that overflows");
  }
}

Json Json::Read(const std::filesystem::path& file) { return Parse(MappedFile(file).bytes(), file); }

Json::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Json::is_text() const { return *this && value_->is_string(); }
bool Json::is_object() const { return *this && value_->is_object(); }
bool Json::is_array() const { return *this && value_->is_array(); }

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
  if (!*this || !patch) return patch ? patch : *this;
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

double Json::Number() const {
  Expect(*this && value_->is_number(), "a number");
  return value_->get<double>();
}

std::string Json::Dump() const { return *this ? value_->dump() : "null"; }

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
