import type { Keyword } from '../redis/command';
import { optionAt } from '../redis/command-options';
import { type Frame, frameOf } from './request-framer';

// The subcommands of CLIENT that the proxy does not pass on as they are.

/**
 * Replaces `redirect` in a CLIENT CAPA. A Valkey replica would answer such a client with its primary's address, which
 * would lead the client past the proxy. The word becomes `none`, since Valkey ignores a capability that it does not
 * know.
 */
export function withoutRedirectCapability(frame: Frame): Frame {
  const { name, words } = frame;
  if (name !== 'CLIENT' || optionAt(words, 1) !== 'CAPA') return frame;
  const kept = words.map((word, at) => (optionAt(words, at) === 'REDIRECT' ? Buffer.from('none') : word));
  return frameOf(kept);
}

type ReplyMode = 'ON' | 'OFF' | 'SKIP';

/** The mode that a command sets, if it is CLIENT REPLY. */
export function replyModeIn({ name, words }: Frame): ReplyMode | undefined {
  if (name !== 'CLIENT' || words.length !== 3 || optionAt(words, 1) !== 'REPLY') return undefined;
  const mode = optionAt(words, 2);
  return mode === 'ON' || mode === 'OFF' || mode === 'SKIP' ? mode : undefined;
}

/** Follows CLIENT REPLY. The server is not told of it, since the proxy needs a reply to every command. */
export class Muting {
  private mode: ReplyMode = 'ON';

  /** Call it for each command in turn, with the mode that it sets. True if the client does not want its reply. */
  mutes(name: Keyword, newMode: ReplyMode | undefined): boolean {
    const { mode } = this;
    if (newMode === undefined) {
      if (mode === 'SKIP' || name === 'RESET') this.mode = 'ON';
      // As in Redis, a RESET is answered after CLIENT REPLY OFF, but not after CLIENT REPLY SKIP.
      return mode === 'SKIP' || this.mode === 'OFF';
    }
    if (newMode !== 'SKIP' || mode !== 'OFF') this.mode = newMode;
    return newMode !== 'ON';
  }
}
