// Hands the server's status to each part of the page. Every part looks after its own elements.

import "./tabs.js"; // first, since the other parts ask which view is shown
import * as admin from "./admin.js";
import * as chat from "./chat.js";
import { setOnline } from "./composer.js";
import { watchServer } from "./connection.js";
import * as inspector from "./inspector.js";
import { resumeMarkdown } from "./markdown.js";
import * as models from "./models.js";
import * as plots from "./plots.js";
import * as setup from "./setup.js";

watchServer((status, state) => {
  setOnline(status !== null);
  for (const part of [admin, plots, setup]) part.update(status, state);
  if (!status) return;
  for (const part of [chat, inspector, models]) part.update(status);
  resumeMarkdown();
});
