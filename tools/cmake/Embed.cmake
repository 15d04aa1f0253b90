# Run by maskl_embed: writes OUTPUT, a C++ table of the FILES under FOLDER.
set(entries "")
foreach(file IN LISTS FILES)
  file(RELATIVE_PATH name ${FOLDER} ${file})
  file(READ ${file} text)
  string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"sv},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"core/embedded.hpp\"

std::span<const maskl::EmbeddedFile> maskl::${FUNCTION}() {
  using namespace std::string_view_literals;  // Counting the characters would pass clang's limit on constexpr steps.
  static constexpr EmbeddedFile files[] = {
${entries}  };
  return files;
}
")
