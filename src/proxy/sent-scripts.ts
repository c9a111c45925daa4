import { EVAL_OF_TEXT, EVALS } from '../commands/command-lists';
import { scriptOf, type UserScript } from '../execute/scripts/user-script';
import { toBuffer } from '../redis/bytes';
import type { Relay } from '../redis/transport';
import { type Frame, frameOf } from './request-framer';

/**
 * The scripts that one client has sent by their text, in front of a cluster. The client takes the proxy for one node,
 * and may send only the SHA1 from then on. But only one node has had the text, so the proxy puts the text back in.
 */
export class SentScripts {
  private readonly sent = new WeakSet<UserScript>();

  constructor(private readonly relay: Relay<unknown>) {}

  /** The same command, or an EVAL in place of an EVALSHA of such a script. */
  withText(frame: Frame): Frame {
    const { name } = frame;
    if (!EVALS.has(name)) return frame;
    const args = frame.words.slice(1);
    const script = scriptOf(this.relay, { name, args });
    if (!script) return frame;
    const evalOfText = EVAL_OF_TEXT.get(name);
    if (!evalOfText) this.sent.add(script);
    if (!evalOfText || !this.sent.has(script)) return frame;
    const words = [Buffer.from(evalOfText), toBuffer(script.text), ...args.slice(1)];
    return frameOf(words);
  }
}
