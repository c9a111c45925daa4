import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import tseslint from 'typescript-eslint';

// Imports point down this list, never up.
const layers = [
  'cli',
  'proxy',
  'migrations',
  'bench',
  'inspect',
  'move',
  'cache',
  'client',
  'structures',
  'execute',
  'commands',
  'collections',
  'protocol',
  'pacing',
  'layout',
  'adapters',
  'redis',
];

// One statement does one thing.
const denseCode = [
  {
    selector: 'AssignmentExpression[left.type="ArrayPattern"][right.type="ArrayExpression"]',
    message: 'Assign each variable in a statement of its own.',
  },
  {
    selector: 'VariableDeclarator[id.type="ArrayPattern"][init.type="ArrayExpression"]',
    message: 'Declare each variable in a statement of its own.',
  },
  {
    selector: ':not(ExpressionStatement, ForStatement) > AssignmentExpression',
    message: 'Make this assignment a statement of its own.',
  },
  {
    selector: 'ForStatement > AssignmentExpression.test',
    message: 'Make this assignment a statement of its own.',
  },
  {
    selector: ':not(ExpressionStatement, ForStatement) > UpdateExpression',
    message: 'Make this increment or decrement a statement of its own.',
  },
];

export default defineConfig(
  { ignores: ['dist', '.cache'] },
  js.configs.recommended,
  { files: ['**/*.mjs'], languageOptions: { globals: { process: 'readonly', console: 'readonly' } } },
  {
    files: ['**/*.ts'],
    extends: [tseslint.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
  },
  {
    files: ['src/**/*.ts'],
    rules: {
      '@typescript-eslint/explicit-function-return-type': ['error', { allowExpressions: true }],
      '@typescript-eslint/prefer-promise-reject-errors': ['error', { allowThrowingUnknown: true }],
      '@typescript-eslint/no-confusing-void-expression': ['error', { ignoreArrowShorthand: true }],
      curly: ['error', 'multi-line'],
      'no-nested-ternary': 'error',
      'no-restricted-syntax': ['error', ...denseCode],
      'no-sequences': ['error', { allowInParentheses: false }],
      'no-void': ['error', { allowAsStatement: true }],
      'one-var': ['error', 'never'],
    },
  },
  layers.slice(1).map((layer, index) => ({
    files: [`src/${layer}/**/*.ts`],
    rules: {
      'no-restricted-imports': [
        'error',
        { patterns: [{ regex: `^(\\.\\./)+(${layers.slice(0, index + 1).join('|')})/` }] },
      ],
    },
  })),
  {
    // Tests carry no type annotations.
    files: ['test/**/*.ts'],
    rules: Object.fromEntries(
      [
        'unsafe-argument',
        'unsafe-assignment',
        'unsafe-call',
        'unsafe-member-access',
        'unsafe-return',
        'explicit-any',
      ].map((rule) => [`@typescript-eslint/no-${rule}`, 'off']),
    ),
  },
);
