# Sets json_headers: the system's nlohmann JSON, or else a pinned release. It is headers only.
find_package(nlohmann_json 3.11 QUIET)
if(nlohmann_json_FOUND)
  get_target_property(json_headers nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
else()
  include(FetchContent)
  FetchContent_Declare(json
    URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
    URL_HASH SHA256=d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d
    SOURCE_SUBDIR include)  # It has no CMakeLists.txt, so nothing is built or installed.
  FetchContent_MakeAvailable(json)
  set(json_headers ${json_SOURCE_DIR}/include)
endif()

# The library holds the facts about the families.
set(families_file ${PROJECT_SOURCE_DIR}/src/models/families.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${families_file})
file(READ ${families_file} families)
file(CONFIGURE OUTPUT families.cc @ONLY CONTENT [[
namespace seqfuse::models {
extern const char kFamiliesJson[] = R"json(@families@)json";
}
]])
