# Marks the headers' plain comments for Doxygen.
# The one at the top describes the file, and its examples are indented.
0,/^#/ {
  s,^( \*|//)   ,\1     ,
  s,^//,///,
  1s,^///,/// @file\n///,
  1s,^/\* ,/** @file\n * ,
}
# C's, above a declaration or after it.
/NOLINT/!s,^/\* ,/** ,
s,([;\,0-9] +)/\* ,\1/**< ,
