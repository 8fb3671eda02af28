add_executable(char_lstm char_lstm.cc)
target_link_libraries(char_lstm PRIVATE seqfuse::seqfuse)

# Guessing takes 8 bits a character, and knowing only how common each is, over 4.
add_test(NAME CharLstmLearns COMMAND char_lstm ${PROJECT_SOURCE_DIR}/LICENSE 60)
set_tests_properties(CharLstmLearns PROPERTIES PASS_REGULAR_EXPRESSION "step +60: [0-2]\\.")
