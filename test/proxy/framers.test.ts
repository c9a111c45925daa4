import assert from 'node:assert/strict';
import fc from 'fast-check';
import { ReplyFramer } from '../../src/adapters/sockets/reply-framer';
import { ProtocolError, RequestFramer } from '../../src/proxy/request-framer';
import { BareClient, request } from '../support/keyshard-proxy';
import { check } from '../support/properties';
import { suite } from '../support/suite';

const cuts = fc.array(fc.integer({ min: 1, max: 12 }), { minLength: 1 });
const word = fc.uint8Array({ maxLength: 20 }).map((bytes) => Buffer.from(bytes));
const scrap = fc.constantFrom(
  '*',
  '$',
  '\r\n',
  '\r',
  '\n',
  '-1',
  '0',
  '1',
  '2',
  '3',
  'a',
  ' ',
  '"',
  "'",
  '\\',
  '\\x41',
  '\0',
  '99999999999',
);
const noise = fc
  .array(
    fc.oneof(
      scrap.map((text) => Buffer.from(text)),
      word,
      fc.array(word, { maxLength: 3 }).map(request),
    ),
    { maxLength: 30 },
  )
  .map((parts) => Buffer.concat(parts));

function piecesOf(bytes: Buffer, sizes: number[]) {
  const pieces = [];
  for (let at = 0; at < bytes.length; at += pieces.at(-1)!.length)
    pieces.push(bytes.subarray(at, at + sizes[pieces.length % sizes.length]!));
  return pieces;
}

/** The commands, and then the protocol error if there is one. */
function framed(pieces: Buffer[]) {
  const framer = Object.assign(new RequestFramer(), { isTrusted: true });
  const found: (Buffer[] | string)[] = [];
  try {
    for (const piece of pieces) {
      framer.push(piece);
      for (let frame; (frame = framer.next());) {
        if (frame.bytes) assert.deepEqual(framed.once(frame.bytes), frame.words);
        found.push(frame.words);
      }
    }
  } catch (error) {
    if (!(error instanceof ProtocolError)) throw error;
    found.push(error.message);
  }
  return found;
}
framed.once = (bytes: Buffer) => {
  const framer = Object.assign(new RequestFramer(), { isTrusted: true });
  framer.push(bytes);
  return framer.next()!.words;
};

const reply = fc.letrec<{ value: string }>((self) => ({
  value: fc.oneof(
    { maxDepth: 3 },
    fc.constantFrom(
      '+OK\r\n',
      '-ERR 5 - x\r\n',
      ':-12\r\n',
      '$-1\r\n',
      '*-1\r\n',
      '_\r\n',
      ',-1.5e3\r\n',
      '#t\r\n',
      '(12345\r\n',
    ),
    fc
      .tuple(fc.constantFrom('$', '=', '!'), word)
      .map(([kind, bytes]) => `${kind}${bytes.length}\r\n${bytes.toString('latin1')}\r\n`),
    fc
      .tuple(fc.constantFrom('*', '~', '>'), fc.array(self('value'), { maxLength: 3 }))
      .map(([kind, items]) => `${kind}${items.length}\r\n${items.join('')}`),
    fc.tuple(self('value'), self('value')).map((pair) => `%1\r\n${pair.join('')}`),
    fc.tuple(self('value'), self('value'), self('value')).map((items) => `|1\r\n${items.join('')}`),
  ),
})).value;

suite("the proxy's framers", (test) => {
  test('commands come out whole, however they are cut', () =>
    check(
      fc.property(fc.array(fc.array(word, { minLength: 1 })), cuts, (commands, sizes) => {
        assert.deepEqual(framed(piecesOf(Buffer.concat(commands.map(request)), sizes)), commands);
      }),
    ));

  test('arbitrary bytes give the same commands or protocol error in arbitrary pieces', () =>
    check(
      fc.property(noise, cuts, (bytes, sizes) =>
        assert.deepEqual(framed(piecesOf(bytes, sizes)), framed([bytes])),
      ),
      3000,
    ));

  test('replies end where they should, however they are cut', () =>
    check(
      fc.property(fc.array(reply), cuts, (replies, sizes) => {
        const [framer, ends] = [new ReplyFramer(), [] as number[]];
        let offset = 0;
        for (const piece of piecesOf(Buffer.from(replies.join(''), 'latin1'), sizes)) {
          for (let at = 0; (at = framer.endIn(piece, at)) >= 0;) ends.push(offset + at);
          offset += piece.length;
        }
        assert.deepEqual(
          ends,
          replies.map((_, at) => replies.slice(0, at + 1).join('').length),
        );
      }),
    ));

  test.standalone('a typed line has the words that Redis finds in it', async ({ redis, site }) => {
    const isValkey = (await redis.info('server')).includes('valkey_version');
    await check(
      fc.asyncProperty(
        fc.array(fc.constantFrom('a', ' ', '"', '"', "'", '\\', 'n', '\\x41', '\t'), { maxLength: 9 }),
        async (parts) => {
          const line = Buffer.from(`EVAL "return ARGV" 0 ${parts.join('')}\r\n`);
          const client = new BareClient(site.ports[0]!);
          client.socket.write(line);
          const [[due], [words]] = [await client.read(), framed([line])];
          client.socket.destroy();
          // Valkey also takes a word that goes on after its closing quote, which Redis and the proxy refuse.
          fc.pre(
            !(isValkey && typeof words === 'string' && due!.startsWith('*') && /["']\S/.test(parts.join(''))),
          );
          assert.equal(
            typeof words === 'string'
              ? `-ERR Protocol error: ${words}\r\n`
              : request(words!.slice(3)).toString(),
            due,
          );
        },
      ),
      400,
    );
  });
});
