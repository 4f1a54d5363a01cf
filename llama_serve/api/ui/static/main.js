// Hands the server's status to each part of the page. Every part looks after its own elements.

import * as chat from "./chat.js";
import { watchServer } from "./connection.js";
import * as inspector from "./inspector.js";
import * as models from "./models.js";
import * as plots from "./plots.js";
import * as setup from "./setup.js";
import "./tabs.js";

watchServer((status) => {
  chat.setOnline(status !== null);
  plots.update(status);
  if (status) for (const part of [chat, inspector, models, setup]) part.update(status);
});
