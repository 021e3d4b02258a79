/* Prints what `doctor` finds: as it goes, or as one JSON document at the end. */
#pragma once

#include "common/findings.h"

struct doctor_output {
	struct findings findings;
	bool as_json;
	struct json_object *list;
};

struct doctor_output doctor_output_empty(void);
/* Returns the exit status. */
int doctor_output_finish(struct doctor_output *output);
