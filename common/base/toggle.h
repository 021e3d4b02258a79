/* A switch that may be left unset, so that a default can apply. */
#pragma once

enum toggle {
	TOGGLE_DEFAULT,
	TOGGLE_ON,
	TOGGLE_OFF,
};
