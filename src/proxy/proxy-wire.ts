import type { Request, Wire } from '../client/request';
import type { Reply, Shape } from '../commands/command';
import { type Bytes, toBuffer } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import { ownSpelling } from '../redis/spelling';
import { CR, decode, encode, encodeList, encodeRequest, itemsOf, orError } from './resp';
import type { Outgoing, Upstream } from './upstream';

export function ask(upstream: Upstream, request: Outgoing): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const onReply = (frame: Buffer): void => {
      const reply = orError(frame);
      if (reply instanceof Error) reject(reply);
      else resolve(reply);
    };
    upstream.send(request, { onReply, onLoss: reject });
  });
}

/** Replies are whole frames, as the server sent them. */
export class ProxyWire implements Wire<Buffer> {
  readonly decode = decode;
  readonly itemsOf = itemsOf;

  constructor(private readonly upstream: Upstream) {}

  request(name: Keyword, given: readonly Arg[], spelling = ownSpelling(name)): Request<Buffer> & Outgoing {
    const request = {
      name,
      args: given.map((arg) => toBuffer(String(arg) as Bytes)),
      bytes: encodeRequest([spelling as Bytes, ...given]),
      send: (): Promise<Buffer> => ask(this.upstream, request),
      passThrough: (): void => void request.send().catch(() => undefined),
      markSurviving: (): void => undefined,
      answer: (): void => undefined,
    };
    return request;
  }

  async sendTogether(given: readonly Request<Buffer>[]): Promise<(Buffer | Error)[]> {
    const requests = given as (Request<Buffer> & Outgoing)[];
    const replies = await this.upstream.sendTogether(requests);
    const [last, multiAt] = [replies.at(-1), requests.findIndex(({ name }) => name === 'MULTI')];
    if (
      requests.at(-1)!.name === 'EXEC' &&
      Buffer.isBuffer(last) &&
      requests.some(({ name }) => /^(SELECT|HELLO|AUTH)$/.test(name))
    ) {
      itemsOf(last)?.forEach(
        (item, at) => item instanceof Error || this.upstream.noteApplied(requests[multiAt + 1 + at]!),
      );
    }
    return replies;
  }

  /** Any EXEC ends a client's WATCH here. */
  nodeOf(): undefined {}

  encode(reply: Reply, shape: Shape): Buffer {
    return encode(reply, shape, this.upstream.condition.protocol);
  }

  startsWith(frame: Buffer, start: string): boolean {
    const at = frame.indexOf(CR) + 2;
    return frame.toString('latin1', at, at + start.length) === start;
  }

  list(items: (Buffer | Error)[] | null): Buffer {
    return items ? encodeList(items) : this.encode(null, 'poppedFrom');
  }
}
