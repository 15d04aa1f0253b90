maskl_test(lang maskl_lang maskl_random_program)
target_compile_definitions(test_lang PRIVATE MASKL_LANGUAGE_PAGE="${PROJECT_SOURCE_DIR}/docs/language.md")
