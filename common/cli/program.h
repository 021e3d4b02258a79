/* What a program does to its process at start, and the library must leave alone. */
#pragma once

/* Logs to stderr, and raises the soft memlock limit to the hard one. */
void program_init(void);
