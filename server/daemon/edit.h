/* A command's edit of one record, which is saved in the config before it takes effect. */
#pragma once

#include "server/daemon/change.h"

enum edit_kind {
	EDIT_SET,
	EDIT_ADD,
	EDIT_REMOVE,
};

enum keeping {
	KEEP_IF_POSSIBLE,
	KEEP_OR_FAIL, /* --save */
	KEEP_NOT,     /* --temporary */
};

struct edit {
	struct change change;
	enum edit_kind kind;
	enum keeping keeping;
	struct export_settings settings;
	/* To set: those that change. To remove: those that the config must still agree on. */
	unsigned options;

	int (*check)(struct change *change);
	change_step *commit;
	bool is_saved, is_defined;
	struct error why_unsaved;
};

static inline struct edit *edit_of(struct change *change)
{
	return container_of(change, struct edit, change);
}

/* A step. Runs `check` if it is not NULL, saves the edit of change->record, and runs `commit`. */
int edit_save(struct edit *edit, int (*check)(struct change *change), change_step *commit);
/* For `commit`, once it has edited the record: notes what a restart would now do. */
void edit_note_outcome(struct edit *edit);
