add_executable(char_lstm char_lstm.cc)
target_link_libraries(char_lstm PRIVATE seqfuse::seqfuse)

# Guessing takes 8 bits a character, and knowing only how common each is, over 4.
add_test(NAME CharLstmLearns COMMAND char_lstm ${PROJECT_SOURCE_DIR}/LICENSE 60)
set_tests_properties(CharLstmLearns PROPERTIES PASS_REGULAR_EXPRESSION "step +60: [0-2]\\.")

add_executable(layer_norm layer_norm.c)
target_link_libraries(layer_norm PRIVATE seqfuse::seqfuse)
add_test(NAME LayerNormFromC COMMAND layer_norm)
set_tests_properties(LayerNormFromC PROPERTIES
  PASS_REGULAR_EXPRESSION "y: -1.34 -0.45 0.89 2.68.*grad x: 0.27, grad scale: -1.34")

# These take models that PyTorch has saved, so tests/python runs them.
add_executable(embed_ids embed_ids.cc)
target_link_libraries(embed_ids PRIVATE seqfuse::seqfuse)

add_executable(generate_ids generate_ids.c)
target_link_libraries(generate_ids PRIVATE seqfuse::seqfuse)

add_executable(stream_signal stream_signal.c)
target_link_libraries(stream_signal PRIVATE seqfuse::seqfuse)

add_executable(denoise denoise.c)
target_link_libraries(denoise PRIVATE seqfuse::seqfuse)

foreach(program generate_ids layer_norm stream_signal denoise)
  set_target_properties(${program} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  target_compile_options(${program} PRIVATE -pedantic-errors -Wall -Wextra)
endforeach()
