/* From an export's settings to an open export. Every call blocks, and may run on any thread. */
#pragma once

#include "server/daemon/settings.h"
#include "server/export/history.h"

/* The caller sets those above `export`, and keeps it until the export is started or discarded. */
struct opening {
	struct server_env *env;
	struct export_settings settings; /* `source`, `id` and `size` may follow a move */
	bool uses_rdma;
	bool is_remembered; /* a restart would open it so too, and must find what it left */
	bool creates_once;
	bool is_move; /* which gives the backend its id */

	struct export *export;
	bool has_created, has_noted_image, has_followed_move;
};

/* Fails as backend_open() does, and then has left nothing behind. */
int open_export(struct opening *opening, struct error *error);
/* Once its export has been discarded: removes the image that it has created. */
void open_undo(const struct opening *opening);

/* Only the backend, with the id that its export would have. */
int open_backend(const struct opening *opening, struct backend_settings settings,
		 struct backend **backend, struct error *error);

/* Fails with -ENOENT if the image has existed, so that `size` would not create it. */
int open_check_image_is_new(const struct state_store *store, const struct export_settings *settings,
			    struct error *error);

/*
 * Until the settings that a restart has are up to date, this note sends it on from their source to
 * the latest one of the export with that id.
 */
int open_note_move(const struct state_store *store, const struct export_settings *settings,
		   const struct id *id, struct error *error);
void open_forget_move(const struct state_store *store, const struct export_settings *settings);

/* What the smallest client pins, apart from any grant. */
uint64_t least_client_bytes(void);
