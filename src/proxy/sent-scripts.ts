import { EVALS } from '../commands/command-lists';
import { scriptOf, type UserScript } from '../execute/scripts/user-script';
import { toBuffer } from '../redis/bytes';
import type { Relay } from '../redis/transport';
import { type Frame, frameOf } from './request-framer';

/**
 * The scripts that one client has sent by their text. It takes the proxy for one node, and so sends their SHA1 from then
 * on, but only one node of a cluster has had the text.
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
    const isBySha = name.startsWith('EVALSHA');
    if (!isBySha) this.sent.add(script);
    if (!isBySha || !this.sent.has(script)) return frame;
    const words = [Buffer.from(name.replace('SHA', '')), toBuffer(script.text), ...args.slice(1)];
    return frameOf(words);
  }
}
