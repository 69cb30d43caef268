import { statusPlugin } from "./status";
import { togglePlugin } from "./toggle";

export default [statusPlugin, togglePlugin];
