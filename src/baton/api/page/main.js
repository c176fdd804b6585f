// Starts the parts, and draws the page again whenever a record changes, in this tab or another.

import { currentChat } from "./chats.js";
import { showComposer, startComposer } from "./composer.js";
import { startConnection } from "./connection.js";
import { startFiles } from "./files.js";
import { startFollowing } from "./follow.js";
import { showModel, startModels } from "./models.js";
import { showStorage } from "./notices.js";
import { startPanels } from "./panels.js";
import { showSidebar, startSidebar } from "./sidebar.js";
import { changed, onChange, startStore } from "./store.js";
import { showTranscript } from "./transcript.js";

onChange(() => {
  const chat = currentChat();
  showStorage();
  showModel(chat);
  showSidebar(chat);
  showComposer(chat);
  showTranscript(chat);
});

startStore();
startPanels();
startModels();
startSidebar();
startFiles();
startComposer();
startFollowing();
startConnection();
changed();
