/* The config files and sources of a host, for the simulation of records. */
#pragma once

#include "server/daemon/record.h"

enum {
	FILE_BLOCKS = 6,
	FILE_BLOCK_BYTES = 4096,
};

void files_begin(void);
void files_end(void);
/* Each source loses what was not synced. */
void files_lose_power(void);

/* NULL removes it. */
void files_put_text(const char *path, const char *text);
int files_read_config(struct config *config, struct error *error);
int files_write_drop_in(const char *path, const char *text, struct error *error);

int files_open_backend(const struct backend_settings *settings, struct backend **backend,
		       struct error *error);
int files_remove_source(const char *path);
bool files_has_source(const char *path);

/* A block is one value, repeated. The write is durable. */
void files_write_block(struct backend *backend, unsigned block, uint8_t value);
uint8_t files_read_block(struct backend *backend, unsigned block);
